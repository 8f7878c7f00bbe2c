//! Seeded properties of the two records that the protocol stores.

#![cfg(test)]

mod hostile;
mod ledger;
mod lock_info;
mod store;
