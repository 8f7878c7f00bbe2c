//! One client's machine: its clocks, its RNG, and its injected faults.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use tflatch::remote::Host;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::history::Event;
use crate::plan::{ClientPlan, HostFault, Plan, Trigger, millis, secs};
use crate::world::{Ending, Stop, World};

pub struct Machine {
    pub index: usize,
    pub plan: Arc<Plan>,
    runner: Arc<Runner>,
    local: Mutex<Local>,
    /// A `watch` channel would wake its waiters in an order that the seed does not decide.
    crashed: CancellationToken,
}

/// What the machines in one runtime share.
struct Runner {
    world: Arc<Mutex<World>>,
    /// The true time at `booted`.
    started: Duration,
    booted: Instant,
    stopped: Notify,
    resumed: Notify,
}

#[derive(Default)]
pub struct Local {
    pub rng: Rng,
    /// How many of its requests have failed.
    pub failures: u32,
    pub steps: u32,
    /// Time that the monotonic clock did not count.
    slept: Duration,
    /// A machine in the cluster cannot stop the shared clock, so its requests stall until this
    /// time.
    stalls_until: Duration,
    skew: i64,
}

impl Machine {
    /// Call it in the machine's own runtime.
    pub fn boot(index: usize, plan: Arc<Plan>, world: Arc<Mutex<World>>) -> Arc<Self> {
        let (started, booted) = (plan.clients[index].arrives, Instant::now());
        let (stopped, resumed) = Default::default();
        Self::on(Arc::new(Runner { world, started, booted, stopped, resumed }), index, plan)
    }

    /// Another machine in this one's runtime.
    pub fn colocate(&self, index: usize) -> Arc<Self> {
        Self::on(self.runner.clone(), index, self.plan.clone())
    }

    fn on(runner: Arc<Runner>, index: usize, plan: Arc<Plan>) -> Arc<Self> {
        let rng = Rng::with_seed(Rng::with_seed(!plan.seed).u64(..) ^ ((index as u64) << 32));
        let local = Mutex::new(Local { rng, skew: plan.clients[index].skew, ..Local::default() });
        let machine = Arc::new(Self { index, plan, runner, local, crashed: Default::default() });
        for &(trigger, fault) in &machine.client().host_faults {
            if let Trigger::After(delay) = trigger {
                let machine = machine.clone();
                tokio::spawn(async move {
                    sleep(machine.client().arrives - machine.runner.started + delay).await;
                    machine.inject(fault).await;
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
        self.runner.started + self.runner.booted.elapsed() + self.local().slept
    }

    /// Lets the machine's tasks run until one of them has to wait for the world.
    pub async fn run(&self) -> Stop {
        self.runner.resumed.notify_waiters();
        self.runner.stopped.notified().await;
        if self.has_crashed() { Stop::Ended(Ending::Abrupt) } else { Stop::NeedsWorld(self.now()) }
    }

    pub fn has_crashed(&self) -> bool {
        self.crashed.is_cancelled()
    }

    /// For a machine in the cluster: `None` as soon as it has crashed.
    pub async fn while_alive<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.crashed.cancelled() => None,
            done = work => Some(done),
        }
    }

    /// For a machine in the cluster, whose end is not that of a process.
    pub async fn end(&self, ending: Ending) {
        self.reach_world(|world| world.end(self.index, ending)).await;
    }

    /// Acts on the world, once that has caught up with this machine. The dead never do.
    pub async fn in_world<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        let is_over = |world: &World| self.has_crashed() || world.endings[self.index].is_some();
        match self.reach_world(|world| (!is_over(world)).then(|| act(world))).await {
            Some(result) => result,
            None => std::future::pending().await,
        }
    }

    async fn reach_world<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        loop {
            {
                let mut world = self.runner.world.lock().unwrap();
                if world.reach(self.now()) {
                    return act(&mut world);
                }
            }
            self.runner.stopped.notify_one();
            self.runner.resumed.notified().await;
        }
    }

    pub async fn record(&self, event: Event) {
        self.in_world(|world| world.record(self.index, event)).await;
    }

    /// Marks a point in a request at which a host fault can strike.
    pub async fn step(&self) {
        let step = Trigger::Step(self.local().steps);
        self.local().steps += 1;
        for &(_, fault) in self.client().host_faults.iter().filter(|(trigger, _)| *trigger == step)
        {
            self.inject(fault).await;
        }
        let stalls_until = self.local().stalls_until;
        if stalls_until > self.now() {
            sleep(stalls_until - self.now()).await;
        }
    }

    async fn inject(&self, fault: HostFault) {
        self.record(Event::HostFault(fault)).await;
        match fault {
            HostFault::Crash => {
                self.crashed.cancel();
                self.runner.stopped.notify_one();
                std::future::pending().await
            }
            HostFault::Pause(length) | HostFault::Suspend(length)
                if self.client().role.is_in_cluster() =>
            {
                let until = self.now() + length;
                self.local().stalls_until = until;
            }
            HostFault::Pause(length) => tokio::time::advance(length).await,
            HostFault::Suspend(length) => self.local().slept += length,
            HostFault::ClockStep(seconds) => self.local().skew += seconds,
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
