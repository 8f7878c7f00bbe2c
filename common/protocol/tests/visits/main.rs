//! What guests are told, a visit at a time. The model covers visits that overlap.

#![cfg(test)]

mod asking;
mod crowds;
mod losing;
mod site;
mod store;
