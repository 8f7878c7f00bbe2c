//! The little that tflatch needs to know about the inside of a state, read as it streams past.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufReader};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{Error, ErrorKind, Result};

/// Why bytes are not a state, as in "it ends early". It quotes none of them.
pub(super) type Malformed = String;

/// A state without its values.
#[derive(Clone, Debug)]
pub(super) struct Outline {
    pub(super) serial: u64,
    pub(super) lineage: String,
    /// `None` if the state is encrypted.
    pub(super) contents: Option<Contents>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Contents {
    pub(super) managed_instances: usize,
    /// It has neither resources nor outputs.
    pub(super) is_empty: bool,
}

#[derive(Deserialize)]
struct Fields {
    version: Option<u64>,
    serial: Option<u64>,
    lineage: Option<String>,
    outputs: Option<std::collections::BTreeMap<String, IgnoredAny>>,
    resources: Option<Vec<Resource>>,
    encryption_version: Option<String>,
    encrypted_data: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Resource {
    mode: Mode,
    instances: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Managed,
    #[serde(other)]
    Other,
}

impl Outline {
    pub(super) async fn read(body: impl Source) -> Result<Result<Self, Malformed>> {
        Ok(parse(body).await?.and_then(|Object(fields)| Self::new(fields)))
    }

    fn new(fields: Fields) -> Result<Self, Malformed> {
        let is_envelope = fields.encryption_version.is_some_and(|version| !version.is_empty());
        let contents = match fields.version {
            None if is_envelope && fields.encrypted_data.is_some() => None,
            Some(4) => {
                let resources = fields.resources.unwrap_or_default();
                let managed = resources.iter().filter(|resource| resource.mode == Mode::Managed);
                Some(Contents {
                    managed_instances: managed.flat_map(|r| r.instances.iter().flatten()).count(),
                    is_empty: resources.is_empty() && fields.outputs.is_none_or(|o| o.is_empty()),
                })
            }
            Some(other) => return Err(format!("it has format {other}, not 4")),
            None => return Err("it has no format version".into()),
        };
        let (serial, lineage) =
            fields.serial.zip(fields.lineage).ok_or("it lacks a serial or a lineage")?;
        Ok(Self { serial, lineage, contents })
    }
}

/// Equal for states that differ only in layout, in the order of names, or in the tool that wrote
/// them. `None` for one that cannot be compared.
pub(super) async fn fingerprint(body: impl Source) -> Result<Option<u64>> {
    #[derive(Deserialize, Hash)]
    struct Compared {
        outputs: Option<Digest>,
        resources: Option<Digest>,
        check_results: Option<Digest>,
        encrypted_data: Option<Digest>,
    }
    Ok(parse::<Compared>(body).await?.ok().map(|compared| Digest::of(compared).0))
}

pub(super) trait Source: Stream<Item = Result<Bytes>> + Send + Unpin + 'static {}
impl<S: Stream<Item = Result<Bytes>> + Send + Unpin + 'static> Source for S {}

async fn parse<T: DeserializeOwned + Send + 'static>(
    body: impl Source,
) -> Result<Result<T, Malformed>> {
    let source = SyncIoBridge::new(StreamReader::new(body.map_err(io::Error::other)));
    let parse = move || serde_json::from_reader(BufReader::with_capacity(1 << 16, source));
    let failed = |cause: io::Error| match cause.downcast::<Error>() {
        Ok(error) => error,
        Err(cause) => Error::new(ErrorKind::Other, "cannot read the state").because(cause),
    };
    match tokio::task::spawn_blocking(parse).await.map_err(|e| failed(e.into()))? {
        Ok(parsed) => Ok(Ok(parsed)),
        Err(error) if error.is_io() => Err(failed(error.into())),
        Err(error) => {
            let what = if error.is_eof() { "ends early" } else { "is malformed" };
            Ok(Err(format!("it {what} at line {}, column {}", error.line(), error.column())))
        }
    }
}

/// A derived struct would also accept a list.
struct Object(Fields);

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OnlyMaps;
        impl<'de> Visitor<'de> for OnlyMaps {
            type Value = Object;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Object, A::Error> {
                Fields::deserialize(MapAccessDeserializer::new(map)).map(Object)
            }
        }
        deserializer.deserialize_map(OnlyMaps)
    }
}

/// A hash of any JSON value. A collision would skip a push, never overwrite a state.
#[derive(Hash)]
struct Digest(u64);

impl Digest {
    fn of(value: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        Self(hasher.finish())
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Digester)
    }
}

struct Digester;

macro_rules! digest_scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Digest, E> {
            Ok(Digest::of((stringify!($type), value.to_string())))
        }
    )*};
}

impl<'de> Visitor<'de> for Digester {
    type Value = Digest;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    digest_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E>(self) -> Result<Digest, E> {
        Ok(Digest::of("null"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Digest, A::Error> {
        let mut digest = Digest::of("list");
        while let Some(item) = items.next_element::<Digest>()? {
            digest = Digest::of((digest, item));
        }
        Ok(digest)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Digest, A::Error> {
        let mut sum = 0_u64;
        while let Some(member) = members.next_entry::<Digest, Digest>()? {
            sum = sum.wrapping_add(Digest::of(member).0);
        }
        Ok(Digest::of(("object", sum)))
    }
}
