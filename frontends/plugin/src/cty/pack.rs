//! From a value's JSON to its MessagePack.

use std::collections::BTreeMap;

use rmp::encode::{self, ByteBuf};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{MAX_DEPTH, Type};

/// A value does not have its type, or is nested too deeply. Values are secret, so it says no more.
#[derive(Debug, PartialEq)]
pub struct Mismatch;

/// Appends values to one buffer.
#[derive(Default)]
pub struct Packer(ByteBuf);

/// The JSON of a value whose type is [`Type::Dynamic`].
#[derive(Deserialize)]
struct Typed<'a> {
    r#type: Type,
    #[serde(borrow)]
    value: &'a RawValue,
}

impl Packer {
    pub fn finish(self) -> Vec<u8> {
        self.0.into_vec()
    }

    pub fn null(&mut self) {
        let Ok(()) = encode::write_nil(&mut self.0);
    }

    pub fn string(&mut self, text: &str) {
        let Ok(()) = encode::write_str(&mut self.0, text);
    }

    /// That many values must follow. No input is large enough to have more than 32 bits can count.
    pub fn list(&mut self, length: usize) {
        let Ok(_) = encode::write_array_len(&mut self.0, length as u32);
    }

    /// That many pairs of a string and a value must follow.
    pub fn map(&mut self, length: usize) {
        let Ok(_) = encode::write_map_len(&mut self.0, length as u32);
    }

    /// Stands where any type may. A value of this one must follow.
    pub fn dynamic(&mut self, r#type: &Type) {
        self.list(2);
        let Ok(()) = encode::write_bin(&mut self.0, r#type.to_string().as_bytes());
    }

    /// A value that is packed already.
    pub fn packed(&mut self, bytes: &[u8]) {
        self.0.as_mut_vec().extend_from_slice(bytes);
    }

    pub fn json(&mut self, json: &RawValue, r#type: &Type) -> Result<(), Mismatch> {
        self.nested(json, r#type, MAX_DEPTH)
    }

    fn nested(&mut self, json: &RawValue, r#type: &Type, depth: usize) -> Result<(), Mismatch> {
        let depth = depth.checked_sub(1).ok_or(Mismatch)?;
        match r#type {
            _ if json.get() == "null" => self.null(),
            Type::Bool => {
                let Ok(()) = encode::write_bool(&mut self.0, parse(json)?);
            }
            Type::Number => self.number(json.get())?,
            Type::String => self.string(&parse::<String>(json)?),
            Type::Dynamic => {
                let Typed { r#type, value } = parse(json)?;
                self.dynamic(&r#type);
                self.nested(value, &r#type, depth)?;
            }
            Type::List(element) | Type::Set(element) => {
                let items: Vec<&RawValue> = parse(json)?;
                self.list(items.len());
                items.iter().try_for_each(|item| self.nested(item, element, depth))?;
            }
            Type::Tuple(elements) => {
                let items: Vec<&RawValue> = parse(json)?;
                (items.len() == elements.len()).then(|| self.list(items.len())).ok_or(Mismatch)?;
                let mut pairs = items.iter().zip(elements);
                pairs.try_for_each(|(item, element)| self.nested(item, element, depth))?;
            }
            Type::Map(element) => {
                let members: BTreeMap<String, &RawValue> = parse(json)?;
                self.map(members.len());
                for (name, member) in members {
                    self.string(&name);
                    self.nested(member, element, depth)?;
                }
            }
            Type::Object(types) => self.object(parse(json)?, types, depth)?,
        }
        Ok(())
    }

    /// As for Terraform, a missing attribute is null, and a spare one is wrong.
    fn object(
        &mut self,
        mut members: BTreeMap<String, &RawValue>,
        types: &BTreeMap<String, Type>,
        depth: usize,
    ) -> Result<(), Mismatch> {
        self.map(types.len());
        for (name, r#type) in types {
            self.string(name);
            self.nested(members.remove(name).unwrap_or(RawValue::NULL), r#type, depth)?;
        }
        members.is_empty().then_some(()).ok_or(Mismatch)
    }

    /// Terraform's numbers have 512 bits. It takes one as text, so none passes through a float.
    fn number(&mut self, json: &str) -> Result<(), Mismatch> {
        if let Ok(whole) = json.parse() {
            let Ok(_) = encode::write_sint(&mut self.0, whole);
        } else if json.starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            self.string(json);
        } else {
            return Err(Mismatch);
        }
        Ok(())
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a RawValue) -> Result<T, Mismatch> {
    serde_json::from_str(json.get()).map_err(|_| Mismatch)
}
