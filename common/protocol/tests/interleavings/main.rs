//! The shipped clients, stepped in seeded random orders on a virtual clock.
#![expect(clippy::print_stdout, reason = "a failing test shows its seed")]

mod store;

use std::time::Duration;

use fastrand::Rng;
use tflatch_protocol::{
    Action, Client, Departure, Event, Failure, Goal, Ledger, LockId, LockSpec, PausePolicy,
    Request, Status, Style,
};

use self::store::{Lock, Store};

const SEEDS: u64 = 150;
const MAX_STEPS: usize = 200_000;
const LEASE: Duration = Duration::from_secs(10);
const LAYOUTS: [&[Style]; 3] = [&[Style::Record], &[Style::Record, Style::Record], &[Style::Lease]];

/// Chances, in thousandths of a step.
#[derive(Clone, Copy, Default)]
struct Faults {
    lost_request: u32,
    lost_reply: u32,
    long_pause: u32,
    reader_dies: u32,
    stock_applies: u32,
    group_is_forced: u32,
}

struct Actor {
    client: Client,
    goal: Goal,
    born: Duration,
    action: Action,
    /// The answer to `action`, on its way back.
    reply: Option<Event>,
    due: Duration,
    /// While it holds the lock: the writes that the state had seen when the hold began.
    writes_at_grant: Option<u64>,
    saw_a_write: bool,
    has_arrived: bool,
    outcome: Option<Result<(), Failure>>,
}

struct World {
    rng: Rng,
    faults: Faults,
    lease: Duration,
    /// Added to every step.
    latency: Duration,
    pause: PausePolicy,
    now: Duration,
    store: Store,
    actors: Vec<Actor>,
    writes: u64,
    stock_holds_until: Option<Duration>,
    /// Indices of actors.
    arrivals: Vec<usize>,
    grants: Vec<usize>,
}

impl World {
    fn new(seed: u64, layout: &[Style], faults: Faults) -> Self {
        // Shown only if the test fails, when the last line is the failing seed.
        println!("seed {seed}, locks {layout:?}");
        let mut rng = Rng::with_seed(seed);
        let locks = layout.iter().map(|style| Lock::new(*style)).collect();
        Self {
            store: Store { locks, has_state: rng.u8(..4) > 0, ..Store::default() },
            rng,
            faults,
            lease: LEASE,
            latency: Duration::ZERO,
            // Every third run pauses all the time.
            pause: match seed % 3 {
                0 => PausePolicy {
                    every: Duration::from_secs(1),
                    length: Duration::from_secs(1),
                    drain: LEASE,
                },
                _ => PausePolicy::default(),
            },
            now: Duration::from_secs(1000),
            actors: Vec::new(),
            writes: 0,
            stock_holds_until: None,
            arrivals: Vec::new(),
            grants: Vec::new(),
        }
    }

    fn add(&mut self, layout: &[Style], goal: Goal, timeout: Duration) {
        let request = Request {
            goal,
            locks: layout
                .iter()
                .map(|style| LockSpec { mechanism: "lock", style: *style })
                .collect(),
            timeout,
            lease: self.lease,
            pause: self.pause,
            write_interval: Duration::ZERO,
            who: String::new(),
            operation: String::new(),
            reason: String::new(),
            path: String::new(),
            version: String::new(),
        };
        let (client, action) = Client::acquire(request, self.rng.u128(..));
        let born = self.now + self.millis(600);
        self.actors.push(Actor {
            client,
            goal,
            born,
            action,
            reply: None,
            due: born,
            writes_at_grant: None,
            saw_a_write: false,
            has_arrived: false,
            outcome: None,
        });
    }

    fn millis(&mut self, most: u64) -> Duration {
        Duration::from_millis(self.rng.u64(1..=most))
    }

    fn chance(&mut self, thousandths: u32) -> bool {
        self.rng.u32(..1000) < thousandths
    }

    fn run(&mut self) {
        for _ in 0..MAX_STEPS {
            let live = self.actors.iter().enumerate().filter(|(_, actor)| actor.outcome.is_none());
            let Some((index, actor)) = live.min_by_key(|(_, actor)| actor.due) else {
                return self.stock_finishes();
            };
            self.now = actor.due;
            self.outsiders_act();
            self.step(index);
            self.check_exclusion();
        }
        panic!("the clients never finished");
    }

    fn outsiders_act(&mut self) {
        if self.stock_holds_until.is_some_and(|until| until <= self.now) {
            self.stock_finishes();
        }
        if self.chance(self.faults.group_is_forced) && self.stock_holds_until.is_none() {
            self.store.locks.iter_mut().filter(|lock| lock.is_shared()).for_each(Lock::free);
        }
        let is_free = self.store.locks.iter().all(|lock| lock.owner().is_none());
        if is_free && self.chance(self.faults.stock_applies) {
            self.store.locks.iter_mut().for_each(|lock| lock.take_as_stock(&"stock".into()));
            self.stock_holds_until = Some(self.now + self.millis(2000));
            self.write_state();
        }
    }

    fn stock_finishes(&mut self) {
        if self.stock_holds_until.take().is_some() {
            self.store.locks.iter_mut().for_each(Lock::free);
        }
    }

    fn write_state(&mut self) {
        self.store.has_state = true;
        self.writes += 1;
    }

    /// A request and its reply are separate steps, so others act in between.
    fn step(&mut self, index: usize) {
        let mut delay = self.latency + self.millis(40);
        if self.chance(self.faults.long_pause) {
            delay += LEASE * 2;
        }
        if self.actors[index].goal == Goal::Read && self.chance(self.faults.reader_dies) {
            self.actors[index].outcome = Some(Err(Failure::Interrupted));
            return;
        }
        match self.actors[index].reply.take() {
            Some(reply) => self.deliver(index, reply),
            None => {
                let (reply, duration) = self.perform(index);
                self.actors[index].reply = Some(reply);
                delay += duration;
            }
        }
        self.actors[index].due = self.now + delay;
    }

    fn perform(&mut self, index: usize) -> (Event, Duration) {
        let action = self.actors[index].action.clone();
        if let Action::Sleep(duration) = action {
            let leaves = *self.actors[index].client.status() == Status::Holding && self.chance(700);
            return match leaves {
                true => (Event::Leave(Departure::Checked), self.millis(500)),
                false => (Event::Woke, duration),
            };
        }
        let failed = (Event::Failed { transient: true }, Duration::ZERO);
        if self.chance(self.faults.lost_request) {
            return failed;
        }
        let reply = self.store.answer(self.now, &action);
        let actor = &mut self.actors[index];
        let lists = |ledger: &Ledger| ledger.entries().any(|entry| entry.id == *actor.client.id());
        if !actor.has_arrived && self.store.ledger.as_ref().is_some_and(|(ledger, _)| lists(ledger))
        {
            actor.has_arrived = true;
            self.arrivals.push(index);
        }
        if self.chance(self.faults.lost_reply) { failed } else { (reply, Duration::ZERO) }
    }

    fn deliver(&mut self, index: usize, reply: Event) {
        let actor = &mut self.actors[index];
        if matches!(reply, Event::Leave(_)) {
            actor.saw_a_write = actor.writes_at_grant.take() != Some(self.writes);
        }
        actor.action = actor.client.step(self.now - actor.born, reply);
        if let Action::Done(outcome) = &actor.action {
            assert!(!(outcome.is_ok() && actor.saw_a_write), "a silent overlap");
            actor.outcome = Some(outcome.clone());
        }
        if *actor.client.status() == Status::Holding && actor.writes_at_grant.is_none() {
            self.grants.push(index);
            if actor.goal == Goal::Write {
                self.write_state();
            }
            self.actors[index].writes_at_grant = Some(self.writes);
        }
    }

    /// Whoever writes has every native lock, so nobody else can have removed or taken one.
    fn check_exclusion(&self) {
        let stock = LockId::from("stock");
        let holding =
            |actor: &&Actor| actor.goal == Goal::Write && *actor.client.status() == Status::Holding;
        let ours = self.actors.iter().filter(holding).map(|actor| actor.client.id());
        for writer in ours.chain(self.stock_holds_until.map(|_| &stock)) {
            assert!(self.store.locks.iter().all(|lock| lock.owner() == Some(writer)));
        }
    }

    fn assert_all_succeeded_and_left(&self, since: usize) {
        for actor in &self.actors[since..] {
            assert_eq!(actor.outcome, Some(Ok(())));
        }
        assert!(self.store.locks.iter().all(|lock| lock.owner().is_none()));
        assert!(self.store.ledger.as_ref().is_some_and(|(ledger, _)| ledger.is_idle()));
    }
}

/// Runs five readers and two writers for each layout and seed.
fn for_each_crowd(faults: Faults, check: impl Fn(&mut World, &[Style])) {
    for (layout, seed) in LAYOUTS.iter().flat_map(|layout| (0..SEEDS).map(move |s| (layout, s))) {
        let mut world = World::new(seed, layout, faults);
        for goal in [[Goal::Read; 5].as_slice(), &[Goal::Write; 2]].concat() {
            world.add(layout, goal, Duration::from_secs(3600));
        }
        world.run();
        check(&mut world, layout);
    }
}

#[test]
fn lost_requests_and_replies_change_neither_the_outcome_nor_the_order() {
    for_each_crowd(Faults { lost_request: 40, lost_reply: 40, ..Faults::default() }, |world, _| {
        world.assert_all_succeeded_and_left(0);
        let granted = |actor: &usize| world.grants.iter().position(|index| index == actor);
        for (place, earlier) in world.arrivals.iter().enumerate() {
            for later in &world.arrivals[place + 1..] {
                let share = [earlier, later].iter().all(|i| world.actors[**i].goal == Goal::Read);
                assert!(share || granted(earlier) < granted(later));
            }
        }
    });
}

#[test]
fn readers_that_will_not_wait_never_refuse_each_other() {
    for (layout, seed) in LAYOUTS.iter().flat_map(|layout| (0..SEEDS).map(move |s| (layout, s))) {
        let mut world = World::new(seed, layout, Faults { lost_reply: 30, ..Faults::default() });
        for _ in 0..2 + seed % 7 {
            world.add(layout, Goal::Read, Duration::ZERO);
        }
        world.run();
        world.assert_all_succeeded_and_left(0);
    }
}

#[test]
fn pauses_deaths_and_outsiders_cause_no_silent_overlap_and_no_stuck_lock() {
    let faults = Faults {
        long_pause: 8,
        reader_dies: 8,
        stock_applies: 40,
        group_is_forced: 10,
        ..Faults::default()
    };
    let losses = std::cell::Cell::new(0);
    for_each_crowd(faults, |world, layout| {
        let lost = |actor: &&Actor| matches!(actor.outcome, Some(Err(Failure::Lost(_))));
        losses.set(losses.get() + world.actors.iter().filter(lost).count());

        let survivors = world.actors.len();
        world.faults = Faults::default();
        world.add(layout, Goal::Write, LEASE + Duration::from_secs(1));
        world.run();
        world.assert_all_succeeded_and_left(survivors);
    });
    assert!(losses.get() > 0, "the faults never cost a reader its lock");
}

#[test]
fn the_shortest_lease_is_released_over_a_slow_link() {
    for layout in LAYOUTS {
        let mut world = World::new(1, layout, Faults::default());
        (world.lease, world.latency) = (Duration::from_secs(2), Duration::from_millis(300));
        world.store.has_state = true;
        world.add(layout, Goal::Read, Duration::ZERO);
        world.run();
        world.assert_all_succeeded_and_left(0);
    }
}

#[test]
fn a_dead_closer_is_outwaited_whatever_its_lease_and_despite_stray_failures() {
    let layout = LAYOUTS[0];
    let mut world = World::new(1, layout, Faults::default());
    (world.lease, world.store.has_state) = (Duration::from_secs(3600), true);
    world.add(layout, Goal::Read, Duration::ZERO);
    for _ in 0..MAX_STEPS {
        if world.store.ledger.as_ref().is_some_and(|(ledger, _)| !ledger.closing.is_empty()) {
            break;
        }
        world.now = world.actors[0].due;
        world.step(0);
    }
    world.actors[0].outcome = Some(Err(Failure::Interrupted));

    (world.lease, world.faults) = (LEASE, Faults { lost_request: 100, ..Faults::default() });
    world.add(layout, Goal::Write, Duration::ZERO);
    world.run();
    world.assert_all_succeeded_and_left(1);
}
