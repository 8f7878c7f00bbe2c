//! The rules by which plans share a state's lock and applies take it alone, in arrival order.
//!
//! Nothing here does I/O, reads a clock or draws a random number. A [`Client`] is a value that
//! takes an [`Event`] and returns an [`Action`], so the driver and a model step the same code.
//! `docs/protocol.md` explains the design.
//!
//! This crate is internal, and any release may change it. Only `tflatch` is a stable interface.

mod action;
mod client;
mod id;
mod ledger;
mod lock_info;
mod native;
mod survey;
mod time;

pub use action::{Action, Departure, Event, Snapshot, Written};
pub use client::{
    Answer, Ask, Blocker, Client, Errand, Failure, Goal, Loss, Refusal, Request, Rival, Status,
};
pub use id::{LockId, Version};
pub use ledger::{
    Closing, Entry, FormatError, Group, Ledger, MAX_LEDGER_BYTES, Mode, PARTED_FOR, PausePolicy,
};
pub use lock_info::LockInfo;
pub use native::{Exchange, Finding, Holder, LockSpec, NativeOp, NativeState, Progress, Style};
pub use survey::{Custody, Survey, Target};
pub use time::{MAX_LEASE, MIN_LEASE, StoreTime};
