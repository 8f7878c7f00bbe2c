//! The messages of provider protocol 6.11 that this provider reads or writes, with only the fields
//! that it uses. Messages of the same layout share a type.
//!
//! Requests hold secrets and states, so none is ever logged.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Enumeration, Message};

#[derive(Clone, PartialEq, Message)]
pub struct DynamicValue {
    #[prost(bytes = "bytes", tag = "1")]
    pub msgpack: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub json: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct Diagnostic {
    #[prost(enumeration = "Severity", tag = "1")]
    pub severity: i32,
    #[prost(string, tag = "2")]
    pub summary: String,
    #[prost(string, tag = "3")]
    pub detail: String,
    #[prost(message, optional, tag = "4")]
    pub attribute: Option<AttributePath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Severity {
    Invalid = 0,
    Error = 1,
    Warning = 2,
}

#[derive(Clone, PartialEq, Message)]
pub struct AttributePath {
    #[prost(message, repeated, tag = "1")]
    pub steps: Vec<Step>,
}

/// One of the two is set.
#[derive(Clone, PartialEq, Message)]
pub struct Step {
    #[prost(string, optional, tag = "1")]
    pub attribute_name: Option<String>,
    #[prost(string, optional, tag = "2")]
    pub element_key_string: Option<String>,
}

/// The response to each call that yields nothing else.
#[derive(Clone, PartialEq, Message)]
pub struct Diagnostics {
    #[prost(message, repeated, tag = "1")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Schema {
    #[prost(message, optional, tag = "2")]
    pub block: Option<Block>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Block {
    #[prost(message, repeated, tag = "2")]
    pub attributes: Vec<Attribute>,
    #[prost(string, tag = "4")]
    pub description: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    /// JSON. Empty if `nested_type` is set.
    #[prost(bytes = "vec", tag = "2")]
    pub r#type: Vec<u8>,
    #[prost(string, tag = "3")]
    pub description: String,
    #[prost(bool, tag = "4")]
    pub required: bool,
    #[prost(bool, tag = "5")]
    pub optional: bool,
    #[prost(bool, tag = "6")]
    pub computed: bool,
    #[prost(bool, tag = "7")]
    pub sensitive: bool,
    #[prost(message, optional, tag = "10")]
    pub nested_type: Option<Object>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Object {
    #[prost(message, repeated, tag = "1")]
    pub attributes: Vec<Attribute>,
    #[prost(enumeration = "NestingMode", tag = "3")]
    pub nesting: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum NestingMode {
    Invalid = 0,
    Single = 1,
}

#[derive(Clone, PartialEq, Message)]
pub struct ServerCapabilities {
    #[prost(bool, tag = "2")]
    pub get_provider_schema_optional: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetProviderSchemaResponse {
    #[prost(message, optional, tag = "1")]
    pub provider: Option<Schema>,
    #[prost(btree_map = "string, message", tag = "3")]
    pub data_source_schemas: BTreeMap<String, Schema>,
    #[prost(message, optional, tag = "6")]
    pub server_capabilities: Option<ServerCapabilities>,
    #[prost(btree_map = "string, message", tag = "10")]
    pub state_store_schemas: BTreeMap<String, Schema>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetMetadataResponse {
    #[prost(message, optional, tag = "1")]
    pub server_capabilities: Option<ServerCapabilities>,
    #[prost(message, repeated, tag = "3")]
    pub data_sources: Vec<TypeName>,
    #[prost(message, repeated, tag = "8")]
    pub state_stores: Vec<TypeName>,
}

/// An entry in the metadata, and the request of `GetStates`.
#[derive(Clone, PartialEq, Message)]
pub struct TypeName {
    #[prost(string, tag = "1")]
    pub type_name: String,
}

/// The request to validate a block, and to read a data source.
#[derive(Clone, PartialEq, Message)]
pub struct ConfigRequest {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(message, optional, tag = "2")]
    pub config: Option<DynamicValue>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReadDataSourceResponse {
    #[prost(message, optional, tag = "1")]
    pub state: Option<DynamicValue>,
    #[prost(message, repeated, tag = "2")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConfigureStateStoreRequest {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(message, optional, tag = "2")]
    pub config: Option<DynamicValue>,
    #[prost(message, optional, tag = "3")]
    pub capabilities: Option<StateStoreCapabilities>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConfigureStateStoreResponse {
    #[prost(message, repeated, tag = "1")]
    pub diagnostics: Vec<Diagnostic>,
    #[prost(message, optional, tag = "2")]
    pub capabilities: Option<StateStoreCapabilities>,
}

/// The host's suggestion, and the provider's choice.
#[derive(Clone, PartialEq, Message)]
pub struct StateStoreCapabilities {
    #[prost(int64, tag = "1")]
    pub chunk_size: i64,
}

/// The request to read or delete a state, and the `meta` of a write. `state_id` is the workspace.
#[derive(Clone, PartialEq, Message)]
pub struct StateName {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(string, tag = "2")]
    pub state_id: String,
}

/// `end` is the offset of the last byte, not of the one after it.
#[derive(Clone, PartialEq, Message)]
pub struct StateRange {
    #[prost(int64, tag = "1")]
    pub start: i64,
    #[prost(int64, tag = "2")]
    pub end: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReadStateBytesResponse {
    #[prost(bytes = "bytes", tag = "1")]
    pub bytes: Bytes,
    #[prost(int64, tag = "2")]
    pub total_length: i64,
    #[prost(message, optional, tag = "3")]
    pub range: Option<StateRange>,
    #[prost(message, repeated, tag = "4")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Clone, PartialEq, Message)]
pub struct WriteStateBytesChunk {
    /// In the first chunk only.
    #[prost(message, optional, tag = "1")]
    pub meta: Option<StateName>,
    #[prost(bytes = "bytes", tag = "2")]
    pub bytes: Bytes,
    #[prost(int64, tag = "3")]
    pub total_length: i64,
    #[prost(message, optional, tag = "4")]
    pub range: Option<StateRange>,
}

#[derive(Clone, PartialEq, Message)]
pub struct LockStateRequest {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(string, tag = "2")]
    pub state_id: String,
    #[prost(string, tag = "3")]
    pub operation: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct LockStateResponse {
    #[prost(string, tag = "1")]
    pub lock_id: String,
    #[prost(message, repeated, tag = "2")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Clone, PartialEq, Message)]
pub struct UnlockStateRequest {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(string, tag = "2")]
    pub state_id: String,
    #[prost(string, tag = "3")]
    pub lock_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetStatesResponse {
    #[prost(string, repeated, tag = "1")]
    pub state_id: Vec<String>,
    #[prost(message, repeated, tag = "2")]
    pub diagnostics: Vec<Diagnostic>,
}
