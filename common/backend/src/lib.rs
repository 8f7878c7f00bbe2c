//! The traits that every tflatch backend offers, and the driver that runs the lock protocol.
//!
//! A backend implements the small traits in [`adapter`]; everything else here is written once on
//! top of them.
//!
//! This crate is internal, and any release may change it. Only `tflatch` is a stable interface. On
//! a type that it re-exports, a method that only our own crates need is `#[doc(hidden)]`.

pub mod adapter;
mod backend;
mod command_line;
mod conditions;
mod config;
pub mod desk;
mod doctor;
mod error;
mod interrupt;
mod lock;
mod payload;
mod proof;
mod retry;
mod state;
pub mod text;
mod workspace;

pub use backend::{Backend, Deletion, MultiState, Workspaces};
#[doc(hidden)]
pub use command_line::CommandLine;
pub use config::BackendConfig;
#[doc(hidden)]
pub use config::{Product, Release, Tool};
pub use doctor::{Check, Verdict};
pub use error::{Error, ErrorKind, Result};
pub use interrupt::Interrupt;
#[doc(hidden)]
pub use lock::host::{Host, on_host};
pub use lock::{ExclusiveLock, LockOptions, LockReport, Participant, SharedLock, Turn, Wait};
pub use state::{Digests, Overwrite, State, StateFile, StateReader};
pub use tflatch_protocol::{LockId, LockInfo, Mode, Version};
pub use workspace::{DEFAULT_WORKSPACE, Workspace};
