//! One participant: the shipped client, or stock.

use std::hash::{Hash, Hasher};
use std::time::Duration;

use tflatch_protocol::{
    Action, Client, Event, Goal, LockId, LockSpec, NativeOp, PausePolicy, Request, Status, Target,
};

use crate::scenario::{Role, Scenario};
use crate::shape::name;
use crate::stock::{Phase, Stock};

pub const LEASE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Actor {
    pub role: Role,
    /// Only for counterexamples.
    pub number: u64,
    pub program: Program,
    pub has_started: bool,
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
}

impl Actor {
    pub fn new(role: Role, number: u64, scenario: &Scenario) -> Self {
        let program = match role {
            Role::Stock => Program::Stock(Box::new(Stock::new(&name(number), None))),
            Role::ForeignGroup => Program::Stock(Box::new(Stock::posing_as_a_group(&name(number)))),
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
            has_started: false,
            overlapped: false,
            forced: false,
            cut_off: false,
        }
    }

    pub fn step(&mut self, now: Duration, event: Event) {
        let Program::Ours(client, action) = &mut self.program else { unreachable!("not ours") };
        *action = client.step(now, event);
        self.has_started = true;
    }

    pub fn id(&self) -> &LockId {
        match &self.program {
            Program::Ours(client, _) => client.id(),
            Program::Stock(stock) => stock.id(),
        }
    }

    pub fn client(&self) -> Option<&Client> {
        match &self.program {
            Program::Ours(client, _) => Some(client),
            Program::Stock(_) => None,
        }
    }

    pub fn action(&self) -> Option<&Action> {
        match &self.program {
            Program::Ours(_, action) => Some(action),
            Program::Stock(_) => None,
        }
    }

    pub fn preview(&self) -> Option<Action> {
        self.client()?.preview()
    }

    pub fn parent(&self) -> Option<&LockId> {
        match &self.program {
            Program::Ours(..) => None,
            Program::Stock(stock) => stock.parent.as_ref(),
        }
    }

    pub fn is_holding(&self) -> bool {
        match &self.program {
            Program::Ours(client, _) => *client.status() == Status::Holding,
            Program::Stock(stock) => stock.phase == Phase::Apply,
        }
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
        self.locks_alone() && self.is_holding() && !self.forced
    }
}

impl Hash for Actor {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.role, self.has_started, self.overlapped, self.forced, self.cut_off).hash(hasher);
        match &self.program {
            Program::Ours(client, Action::Sleep(_)) => client.essence().hash(hasher),
            Program::Ours(client, action) => (client.essence(), action).hash(hasher),
            Program::Stock(stock) => stock.hash(hasher),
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
        who,
        operation,
        reason,
        path,
        version,
    }
}
