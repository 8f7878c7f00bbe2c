//! Catching interrupts, so that tflatch outlives its child and releases what it holds.

use std::pin::pin;

use tflatch::{Interrupt, Result};

use super::system::{HANGUP, Listener, Signal};
use crate::ui::stderr;

/// The interrupts that this process receives.
pub struct Signals {
    listener: Listener,
    stages: Interrupt,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        Ok(Self { listener: Listener::new()?, stages: Interrupt::new() })
    }

    /// Fired by the signals that arrive [`during`](Self::during) tflatch's own work.
    pub fn interrupt(&self) -> Interrupt {
        self.stages.clone()
    }

    /// A signal that is the child's to act on. It still stops tflatch from starting anything else.
    pub(super) async fn next_for_child(&mut self) -> Signal {
        let signal = self.listener.next().await;
        self.stages.stop();
        signal
    }

    fn escalate(&self, signal: Signal) {
        if !self.stages.is_stopped() {
            stderr::note("stopping; interrupt again to cancel");
            self.stages.stop();
        } else if signal != HANGUP {
            stderr::note("cancelling; a state write that has begun is still finished");
            self.stages.cancel();
        }
    }

    /// Runs `work`, which the first interrupt may cut short.
    pub async fn unless_stopped<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let interrupt = self.interrupt();
        self.during(interrupt.unless_stopped(work)).await
    }

    /// Runs `work`, turning the first interrupt into *stop* and the second into *cancel*.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                signal = self.listener.next() => self.escalate(signal),
                done = &mut work => return done,
            }
        }
    }
}
