//! One client's machine: its clocks, its luck, and what befalls it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use tflatch_backend::Host;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::history::Event;
use crate::plan::{ClientPlan, Mishap, Plan, Trigger, millis, secs};
use crate::world::{Ending, Stop, World};

pub struct Machine {
    pub index: usize,
    pub plan: Arc<Plan>,
    world: Arc<Mutex<World>>,
    booted: Instant,
    local: Mutex<Local>,
    crashed: AtomicBool,
    stopped: Notify,
    resumed: Notify,
}

pub struct Local {
    pub rng: Rng,
    /// How many of its requests have failed.
    pub failures: u32,
    pub steps: u32,
    /// Time that the monotonic clock did not count.
    slept: Duration,
    skew: i64,
}

impl Machine {
    /// Call it in the machine's own runtime.
    pub fn boot(index: usize, plan: Arc<Plan>, world: Arc<Mutex<World>>) -> Arc<Self> {
        let rng = Rng::with_seed(Rng::with_seed(!plan.seed).u64(..) ^ ((index as u64) << 32));
        let skew = plan.clients[index].skew;
        let machine = Arc::new(Self {
            index,
            plan,
            world,
            booted: Instant::now(),
            local: Mutex::new(Local { rng, failures: 0, steps: 0, slept: Duration::ZERO, skew }),
            crashed: AtomicBool::new(false),
            stopped: Notify::new(),
            resumed: Notify::new(),
        });
        for &(trigger, mishap) in &machine.client().mishaps {
            if let Trigger::After(delay) = trigger {
                let machine = machine.clone();
                tokio::spawn(async move {
                    sleep(delay).await;
                    machine.suffer(mishap).await;
                });
            }
        }
        machine
    }

    pub fn client(&self) -> &ClientPlan {
        &self.plan.clients[self.index]
    }

    pub fn local(&self) -> MutexGuard<'_, Local> {
        self.local.lock().unwrap()
    }

    /// A duration from one millisecond to `most`.
    pub fn up_to(&self, most: Duration) -> Duration {
        millis(self.local().rng.u64(1..=most.as_millis() as u64))
    }

    /// The true time, which no client can see.
    pub fn now(&self) -> Duration {
        self.client().arrives + self.booted.elapsed() + self.local().slept
    }

    /// Lets the machine's tasks run until one of them has to wait for the world.
    pub async fn run(&self) -> Stop {
        self.resumed.notify_waiters();
        self.stopped.notified().await;
        match self.crashed.load(Ordering::Relaxed) {
            true => Stop::Ended(Ending::Abrupt),
            false => Stop::NeedsWorld(self.now()),
        }
    }

    /// Acts on the world, once that has caught up with this machine.
    pub async fn in_world<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        loop {
            if !self.crashed.load(Ordering::Relaxed) {
                let mut world = self.world.lock().unwrap();
                if world.reach(self.now()) {
                    return act(&mut world);
                }
            }
            self.stopped.notify_one();
            self.resumed.notified().await;
        }
    }

    pub async fn record(&self, event: Event) {
        self.in_world(|world| world.record(self.index, event)).await;
    }

    /// Marks a point in a request at which a mishap can strike.
    pub async fn step(&self) {
        let step = Trigger::Step(self.local().steps);
        self.local().steps += 1;
        for &(_, mishap) in self.client().mishaps.iter().filter(|(trigger, _)| *trigger == step) {
            self.suffer(mishap).await;
        }
    }

    async fn suffer(&self, mishap: Mishap) {
        self.record(Event::Mishap(mishap)).await;
        match mishap {
            Mishap::Crash => {
                self.crashed.store(true, Ordering::Relaxed);
                self.stopped.notify_one();
                std::future::pending().await
            }
            Mishap::Pause(length) => tokio::time::advance(length).await,
            Mishap::Suspend(length) => self.local().slept += length,
            Mishap::ClockStep(seconds) => self.local().skew += seconds,
        }
    }
}

impl Host for Machine {
    fn seed(&self) -> u128 {
        self.local().rng.u128(..)
    }

    fn wall_clock(&self) -> SystemTime {
        let right = UNIX_EPOCH + self.plan.store.clock + self.now();
        let skew = self.local().skew;
        if skew < 0 { right - secs(skew.unsigned_abs()) } else { right + secs(skew.unsigned_abs()) }
    }
}
