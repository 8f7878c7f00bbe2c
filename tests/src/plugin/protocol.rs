//! The provider protocol as the real Terraform has it.
//!
//! Terraform's binary holds the descriptor of its messages. The test host encodes by that, so a wrong
//! name or number in the provider fails a test even for calls that no released Terraform makes.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{BufMut, Bytes};
use memchr::memmem;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor, SerializeOptions};
use serde_json::{Value, json};

use crate::project::Tool;

static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    // A descriptor's first field is the name of its file, and its last the syntax.
    const FIRST: &[u8] = b"\n\x0ftfplugin6.proto\x12";
    const LAST: &[u8] = b"b\x06proto3";
    let binary = std::fs::read(Tool::Terraform.path()).unwrap();
    let start = &binary[memmem::find(&binary, FIRST).expect("the descriptor in terraform")..];
    let mut pool = DescriptorPool::global();
    let descriptor = &start[..memmem::find(start, LAST).unwrap() + LAST.len()];
    pool.decode_file_descriptor_proto(descriptor).unwrap();
    pool
});

/// A method of the provider's service. Messages are JSON, with the wire's names for fields.
pub struct Method(MethodDescriptor);

impl Method {
    pub fn named(name: &str) -> Self {
        let service = POOL.get_service_by_name("tfplugin6.Provider").unwrap();
        Self(service.methods().find(|method| method.name() == name).expect(name))
    }

    pub fn path(&self) -> String {
        format!("/tfplugin6.Provider/{}", self.0.name())
    }

    pub fn encode(&self, request: Value) -> Bytes {
        frame(&DynamicMessage::deserialize(self.0.input(), request).unwrap().encode_to_vec())
    }

    pub fn decode(&self, response: Bytes) -> Value {
        let message = DynamicMessage::decode(self.0.output(), response).unwrap();
        assert_eq!(message.unknown_fields().count(), 0);
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .stringify_64_bit_integers(false)
            .skip_default_fields(false);
        message.serialize_with_options(serde_json::value::Serializer, &options).unwrap()
    }
}

/// A message as gRPC sends it.
pub fn frame(message: &[u8]) -> Bytes {
    let mut framed = vec![0];
    framed.put_u32(message.len() as u32);
    framed.put(message);
    framed.into()
}

/// The JSON for a field of bytes.
pub fn to_field(bytes: &[u8]) -> Value {
    STANDARD.encode(bytes).into()
}

pub fn from_field(field: &Value) -> Vec<u8> {
    STANDARD.decode(field.as_str().unwrap()).unwrap()
}

/// A block's arguments as a `DynamicValue`.
pub fn packed(arguments: &Value) -> Value {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, &to_msgpack(arguments)).unwrap();
    json!({ "msgpack": to_field(&bytes) })
}

/// A `DynamicValue` as JSON. A value of any type is a pair of its type and itself.
pub fn unpacked(value: &Value) -> Value {
    from_msgpack(rmpv::decode::read_value(&mut &from_field(&value["msgpack"])[..]).unwrap())
}

fn to_msgpack(json: &Value) -> rmpv::Value {
    match json {
        Value::Null => rmpv::Value::Nil,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => number.as_i64().unwrap().into(),
        Value::String(text) if text == super::UNKNOWN => rmpv::Value::Ext(0, vec![0]),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_msgpack).collect(),
        Value::Object(members) => rmpv::Value::Map(
            members.iter().map(|(name, value)| (name.as_str().into(), to_msgpack(value))).collect(),
        ),
    }
}

fn from_msgpack(packed: rmpv::Value) -> Value {
    match packed {
        rmpv::Value::Nil => Value::Null,
        rmpv::Value::Boolean(flag) => flag.into(),
        rmpv::Value::Integer(number) => number.as_i64().into(),
        rmpv::Value::String(text) => text.into_str().into(),
        rmpv::Value::Binary(r#type) => serde_json::from_slice(&r#type).unwrap(),
        rmpv::Value::Array(items) => items.into_iter().map(from_msgpack).collect(),
        rmpv::Value::Map(members) => members
            .into_iter()
            .map(|(name, value)| (name.as_str().unwrap().to_owned(), from_msgpack(value)))
            .collect(),
        other => panic!("a provider should not send {other}"),
    }
}

/// A value of any type as the JSON form of a `DynamicValue` has it.
pub fn with_type(value: &Value) -> Value {
    json!({ "type": type_of(value), "value": value })
}

fn type_of(value: &Value) -> Value {
    match value {
        Value::Null => json!("dynamic"),
        Value::Bool(_) => json!("bool"),
        Value::Number(_) => json!("number"),
        Value::String(_) => json!("string"),
        Value::Array(items) => json!(["tuple", Value::from_iter(items.iter().map(type_of))]),
        Value::Object(members) => {
            json!(["object", Value::from_iter(members.iter().map(|(name, v)| (name, type_of(v))))])
        }
    }
}
