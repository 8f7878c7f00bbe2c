//! Seeded properties of the text that people give to a backend, and of what is shown to them.

#![cfg(test)]

mod durations;
mod settings;
