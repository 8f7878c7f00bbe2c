//! One participant: the shipped client, or stock.

use std::hash::{Hash, Hasher};
use std::time::Duration;

use tflatch_protocol::{
    Action, Client, Event, Goal, LockId, LockSpec, NativeOp, PausePolicy, Request, Status, Target,
};

use crate::guest::Guest;
use crate::scenario::{Role, Scenario};
use crate::shape::name;
use crate::stock::{Phase, Stock};

pub const LEASE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Actor {
    pub role: Role,
    /// Only for counterexamples.
    pub number: u64,
    /// Tells guests and visits apart, which can wait without being in the ledger.
    pub rank: u8,
    pub program: Program,
    /// Set for a guest. A visit that nobody listens to any more has only the role.
    pub guest: Option<Guest>,
    /// For a guest, this is about its current visit.
    pub has_started: bool,
    /// When the client's own clock started.
    born: Duration,
    /// A writer was at work during its hold.
    pub overlapped: bool,
    /// A person has taken its native lock away.
    pub forced: bool,
    /// It had reason to give up while it was leaving.
    pub cut_off: bool,
}

#[derive(Clone)]
pub enum Program {
    /// With the action that it is about to take.
    Ours(Box<Client>, Action),
    Stock(Box<Stock>),
    /// A guest between its grant and its unlock, for which no server does anything.
    AtWork,
}

impl Actor {
    pub fn new(role: Role, number: u64, scenario: &Scenario) -> Self {
        let program = match role {
            Role::Stock => Program::Stock(Box::new(Stock::new(&name(number), None))),
            Role::ForeignGroup => Program::Stock(Box::new(Stock::posing_as_a_group(&name(number)))),
            Role::GuestReader | Role::GuestWriter => {
                let guest = Guest { id: name(number).into(), was_granted: false, is_bare: false };
                let mut actor = Self::running(role, number, Program::AtWork);
                (actor.guest, actor.rank) = (Some(guest), number as u8);
                actor.visit(number, scenario);
                return actor;
            }
            _ => {
                let (client, action) = Client::acquire(request(role, scenario), number.into());
                Program::Ours(Box::new(client), action)
            }
        };
        Self::running(role, number, program)
    }

    pub fn started_by(wrapper: &LockId, number: u64) -> Self {
        let stock = Stock::new(&name(number), Some(wrapper.clone()));
        Self::running(Role::Stock, number, Program::Stock(Box::new(stock)))
    }

    pub fn unlocker(target: Target, number: u64, scenario: &Scenario) -> Self {
        let request = request(Role::Unlocker, scenario);
        let (client, action) = Client::evict(request, number.into(), target);
        Self::running(Role::Unlocker, number, Program::Ours(Box::new(client), action))
    }

    fn running(role: Role, number: u64, program: Program) -> Self {
        Self {
            role,
            number,
            program,
            rank: 0,
            guest: None,
            has_started: false,
            born: Duration::ZERO,
            overlapped: false,
            forced: false,
            cut_off: false,
        }
    }

    /// Gives a guest a new visit. Its holds last one lease, so that dead guests are outwaited too.
    pub fn visit(&mut self, seed: u64, scenario: &Scenario) {
        let errands = self.guest.iter().map(|guest| guest.errand(self.role)).collect();
        let (client, action) =
            Client::visit(request(self.role, scenario), seed.into(), errands, LEASE);
        self.program = Program::Ours(Box::new(client), action);
        (self.has_started, self.born, self.cut_off) = (false, Duration::ZERO, false);
    }

    /// A guest's visit, without the guest.
    pub fn unheard(&self, number: u64, rank: u8) -> Self {
        Self { number, rank, guest: None, overlapped: false, forced: false, ..self.clone() }
    }

    pub fn step(&mut self, now: Duration, event: Event) {
        if self.visits() && !self.has_started {
            self.born = now;
        }
        let Program::Ours(client, action) = &mut self.program else { unreachable!("not ours") };
        *action = client.step(now - self.born, event);
        self.has_started = true;
    }

    pub fn id(&self) -> &LockId {
        match (&self.guest, &self.program) {
            (Some(guest), _) => &guest.id,
            (_, Program::Ours(client, _)) => client.id(),
            (_, Program::Stock(stock)) => stock.id(),
            (None, Program::AtWork) => unreachable!("only a guest is at work"),
        }
    }

    pub fn client(&self) -> Option<&Client> {
        if let Program::Ours(client, _) = &self.program { Some(client) } else { None }
    }

    pub fn action(&self) -> Option<&Action> {
        if let Program::Ours(_, action) = &self.program { Some(action) } else { None }
    }

    pub fn preview(&self) -> Option<Action> {
        self.client()?.preview()
    }

    pub fn parent(&self) -> Option<&LockId> {
        if let Program::Stock(stock) = &self.program { stock.parent.as_ref() } else { None }
    }

    pub fn is_stock(&self) -> bool {
        matches!(self.program, Program::Stock(_))
    }

    /// Whether its clients are visits.
    pub fn visits(&self) -> bool {
        matches!(self.role, Role::GuestReader | Role::GuestWriter)
    }

    pub fn is_holding(&self) -> bool {
        match &self.program {
            Program::Ours(client, _) => *client.status() == Status::Holding,
            Program::Stock(stock) => stock.phase == Phase::Apply,
            Program::AtWork => true,
        }
    }

    /// Whether it is a reader that found no state.
    pub fn is_bare(&self) -> bool {
        self.guest.as_ref().is_some_and(|guest| guest.is_bare)
            || self.client().is_some_and(Client::is_bare)
    }

    pub fn is_leaving(&self) -> bool {
        self.client().is_some_and(|client| *client.status() == Status::Leaving)
    }

    pub fn is_asleep(&self) -> bool {
        matches!(self.action(), Some(Action::Sleep(_)))
    }

    pub fn is_about_to_delete(&self) -> bool {
        matches!(self.action(), Some(Action::Native { op: NativeOp::Release(_), .. }))
    }

    /// Whether the native locks carry its own id.
    pub fn locks_alone(&self) -> bool {
        matches!(self.role, Role::Writer | Role::Stock | Role::ForeignGroup)
    }

    /// Whether it is at work, and entitled to be alone.
    pub fn is_writing(&self) -> bool {
        (self.locks_alone() || self.role == Role::GuestWriter) && self.is_holding() && !self.forced
    }
}

impl Hash for Actor {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.role, self.has_started, self.overlapped, self.forced, self.cut_off).hash(hasher);
        (&self.guest, self.rank, self.born).hash(hasher);
        match &self.program {
            Program::Ours(client, Action::Sleep(_)) => client.essence().hash(hasher),
            Program::Ours(client, action) => (client.essence(), action).hash(hasher),
            Program::Stock(stock) => stock.hash(hasher),
            Program::AtWork => {}
        }
    }
}

/// How many of the store's locks this role does not know of.
pub fn skipped_locks(role: Role) -> usize {
    usize::from(role == Role::TableReader)
}

fn request(role: Role, scenario: &Scenario) -> Request {
    let locks = scenario.locks.iter().zip(["first", "second"]).skip(skipped_locks(role));
    let (who, operation, reason, path, version) = Default::default();
    Request {
        goal: match role {
            Role::Reader | Role::TableReader => Goal::Read,
            Role::Wrapper => Goal::Turn,
            _ => Goal::Write,
        },
        locks: locks.map(|(kind, mechanism)| LockSpec { mechanism, style: kind.style() }).collect(),
        timeout: if scenario.waits { LEASE * 100 } else { Duration::ZERO },
        lease: LEASE,
        // Pausing for stock is a matter of minutes, and so of the simulation.
        pause: PausePolicy { every: Duration::ZERO, length: LEASE * 100, drain: Duration::ZERO },
        write_interval: Duration::ZERO,
        retry_budget: Duration::ZERO,
        ledger_table: String::new(),
        who,
        operation,
        reason,
        path,
        version,
    }
}
