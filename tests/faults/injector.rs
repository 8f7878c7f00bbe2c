//! The fault proxy's handler: it delays, throttles, drops and repeats a random share of the requests.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use tflatch_tests::{Call, Request, Response, client, eventually, pooled_client};
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use crate::blind_deletes::{self, BlindDeletes};
use crate::history::{Event, History};
use crate::stamp::Stamp;

/// Of the native locks, the state and its digest.
const PERCENT_OF_WRITES: u32 = 20;
const PERCENT_OF_LEDGER_WRITES: u32 = 8;
const PERCENT_OF_READS: u32 = 2;
const MAX_DELAY: Duration = Duration::from_millis(400);
/// Longer than a lease.
const MAX_LATENESS: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    DelayRequest,
    DelayReply,
    /// The store says that it has too many requests.
    Throttle,
    DropRequest,
    DropReply,
    /// The store gets it twice in a row, and the client gets the second reply.
    Repeat,
    /// The client gets its reply, and the store gets the request again later.
    RepeatLate,
    /// The client's connection breaks, and the store gets the request later.
    LandLate,
}

impl Fault {
    /// From the mildest to the worst.
    pub const ALL: [Self; 8] = [
        Self::DelayRequest,
        Self::DelayReply,
        Self::Throttle,
        Self::DropRequest,
        Self::DropReply,
        Self::Repeat,
        Self::RepeatLate,
        Self::LandLate,
    ];

    fn up_to(worst: Self) -> &'static [Self] {
        &Self::ALL[..=worst as usize]
    }
}

pub struct Injector {
    history: Arc<History>,
    random: Mutex<Rng>,
    is_faulty: AtomicBool,
    throttles: AtomicBool,
    /// Set for a store that ignores conditions on a delete.
    blind_deletes: Option<BlindDeletes>,
    connections: reqwest::Client,
    arrivals: AtomicU64,
    /// The arrival numbers of the requests that may yet reach the store.
    under_way: watch::Sender<BTreeSet<u64>>,
}

impl Injector {
    /// It begins without faults.
    pub fn new(history: Arc<History>, seed: u64, deletes_blindly: bool) -> Arc<Self> {
        Arc::new(Self {
            history,
            random: Mutex::new(Rng::with_seed(seed)),
            is_faulty: AtomicBool::new(false),
            throttles: AtomicBool::new(false),
            blind_deletes: deletes_blindly.then(BlindDeletes::default),
            connections: pooled_client(),
            arrivals: AtomicU64::new(0),
            under_way: watch::Sender::default(),
        })
    }

    pub fn set_faulty(&self, is_faulty: bool) {
        self.is_faulty.store(is_faulty, Ordering::SeqCst);
    }

    /// Until then, the other faults come without this one.
    pub fn begin_throttling(&self) {
        self.throttles.store(true, Ordering::SeqCst);
    }

    /// Waits until no request that has arrived so far can still land.
    pub async fn drain(&self) {
        let next = self.arrivals.load(Ordering::SeqCst);
        let mut under_way = self.under_way.subscribe();
        let drained = under_way.wait_for(|all| all.first().is_none_or(|oldest| *oldest >= next));
        eventually("the requests under way end", drained).await.unwrap();
    }

    /// A request takes its course in a task of its own, even if its client dies.
    pub async fn handle(self: Arc<Self>, request: Call) -> Option<Response> {
        let number = self.arrivals.fetch_add(1, Ordering::SeqCst);
        self.under_way.send_modify(|all| all.extend([number]));
        let (client, reply) = oneshot::channel();
        tokio::spawn(async move {
            self.carry(&request, client).await;
            self.under_way.send_modify(|all| all.retain(|other| *other != number));
        });
        reply.await.ok()?
    }

    async fn carry(&self, request: &Call, client: oneshot::Sender<Option<Response>>) {
        let (fault, share) = self.draw(request);
        let reply = match fault {
            None | Some(Fault::RepeatLate) => self.send(request).await,
            Some(Fault::DropRequest | Fault::LandLate) => None,
            Some(Fault::DropReply) => self.send(request).await.and(None),
            Some(Fault::DelayRequest) => {
                sleep(MAX_DELAY.mul_f64(share)).await;
                self.send(request).await
            }
            Some(Fault::DelayReply) => {
                let reply = self.send(request).await;
                sleep(MAX_DELAY.mul_f64(share)).await;
                reply
            }
            Some(Fault::Throttle) => Some(request.throttling()),
            Some(Fault::Repeat) => {
                self.send(request).await;
                self.send(request).await
            }
        };
        // The client may have been killed.
        let _ = client.send(reply);

        if matches!(fault, Some(Fault::RepeatLate | Fault::LandLate)) {
            // Mostly soon, when it races with its sender's next steps.
            sleep(MAX_LATENESS.mul_f64(share.powi(3))).await;
            if self.send(request).await.is_some_and(|reply| reply.status().is_success()) {
                self.history.record(Event::LandedLate(describe(request)));
            }
        }
    }

    /// The request's fault, if any, and its share of the longest delay.
    fn draw(&self, request: &Request) -> (Option<Fault>, f64) {
        let mut random = self.random.lock().unwrap();
        let percent = match (request.is_write(), request.puts_ledger()) {
            (false, _) => PERCENT_OF_READS,
            (true, true) => PERCENT_OF_LEDGER_WRITES,
            (true, false) => PERCENT_OF_WRITES,
        };
        let strikes = self.is_faulty.load(Ordering::SeqCst) && random.u32(..100) < percent;
        let fault = strikes.then(|| *random.choice(self.faults_for(request)).unwrap());
        let fault = fault
            .filter(|fault| *fault != Fault::Throttle || self.throttles.load(Ordering::SeqCst));
        if let Some(fault) = fault {
            self.history.record(Event::Injected(fault, describe(request)));
        }
        (fault, random.f64())
    }

    /// The faults under which the promises hold.
    fn faults_for(&self, request: &Request) -> &'static [Fault] {
        let is_blind_delete = self.blind_deletes.is_some() && request.method() == "DELETE";
        Fault::up_to(if !request.is_from_tflatch() {
            // Terraform resends a request for its lock, and then trips over that lock.
            Fault::DelayReply
        } else if !request.is_write() || is_blind_delete {
            // A second read changes nothing. A second delete would remove the next holder's lock.
            Fault::DropReply
        } else {
            Fault::LandLate
        })
    }

    async fn send(&self, request: &Call) -> Option<Response> {
        // A kept connection can break, which would be a fault that Terraform does not survive.
        let client = if request.is_from_tflatch() { &self.connections } else { client() };
        let reply = request.forward_with(client);
        let reply = match &self.blind_deletes {
            Some(store) if blind_deletes::changes_lock(request) => {
                store.pass(request, reply, &self.history).await?
            }
            _ => reply.await?,
        };
        // The first state, with the counter at zero, is no run's.
        let stamp = Stamp::find(request.body()).filter(|stamp| stamp.count > 0);
        if let Some(stamp) = stamp.filter(|_| reply.status().is_success()) {
            self.history.record(Event::Stored(stamp.author, stamp.count));
        }
        Some(reply)
    }
}

fn describe(request: &Request) -> String {
    let action = request.header("x-amz-target").or(request.header("x-ms-lease-action"));
    format!("{} {} {}", request.method(), request.target(), action.unwrap_or_default())
}
