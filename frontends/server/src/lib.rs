//! Serves tflatch's backends to the `http` backend of Terraform and OpenTofu.
//!
//! This crate is internal, and any release may change it. Only `tflatch` is a stable interface.

mod audit;
mod body;
mod call;
mod config;
mod connection;
mod desks;
mod limits;
mod locking;
mod metrics;
mod operations;
mod refusal;
mod routes;
mod server;
mod service;
mod setup;
mod states;
mod tab;
mod target;
mod tls;
mod users;
mod workspaces;
mod writers;

pub use server::Server;
pub use setup::Setup;
pub use tab::Leftover;
pub use users::Token;

/// The header by which a client knows that `?locks` was answered by such a server.
pub const LOCKS_HEADER: &str = "tflatch-locks";
