//! How often each thing has happened, and what a run has yet to show.

use std::collections::BTreeMap;
use std::fmt;

use crate::check::StoreKind;
use crate::history::{Client, Event, Outcome, RunId};
use crate::injector::Fault;

#[derive(Clone, Default)]
pub struct Tally {
    /// The runs that have not ended.
    running: BTreeMap<RunId, Running>,
    pub acquisitions: usize,
    pub writers_entered: usize,
    pub failures: usize,
    entered: Counts<Client>,
    succeeded: Counts<Client>,
    expired: Counts<Client>,
    pub expired_beside_a_writer: usize,
    void: Counts<Client>,
    gave_up: Counts<Client>,
    /// Why runs other than Terraform's gave up. Unlike those, they queue, so it is worth a look.
    excuses: Vec<String>,
    stopped: Counts<Client>,
    killed: Counts<Client>,
    faults: Counts<Fault>,
    landed_late: usize,
    withheld: usize,
    forced: usize,
    digests_repaired: usize,
    stored: usize,
}

#[derive(Clone)]
struct Running {
    client: Client,
    /// How many writers had entered when this run did, itself included.
    writers_before: Option<usize>,
    met_a_writer: bool,
}

impl Tally {
    pub fn count(&mut self, event: &Event) {
        match event {
            &Event::Started(run, client) => {
                self.running
                    .insert(run, Running { client, writers_before: None, met_a_writer: false });
            }
            Event::Entered(run) => {
                let client = self.client(*run);
                self.acquisitions += 1;
                self.writers_entered += usize::from(!client.is_reader());
                self.entered.add(client);
                self.running.get_mut(run).unwrap().writers_before = Some(self.writers_entered);
            }
            Event::Exited(run) => {
                let run = self.running.get_mut(run).unwrap();
                run.met_a_writer = run.writers_before != Some(self.writers_entered);
            }
            Event::Ended(run, outcome) => self.end(*run, outcome),
            Event::Stopped(run) => self.stopped.add(self.client(*run)),
            Event::Forced(_) => self.forced += 1,
            Event::DigestRepaired(_) => self.digests_repaired += 1,
            Event::Stored(..) => self.stored += 1,
            Event::Injected(fault, _) => self.faults.add(*fault),
            Event::LandedLate(_) => self.landed_late += 1,
            Event::Withheld => self.withheld += 1,
            Event::Saw(..) | Event::Continued(_) | Event::Closed { .. } => {}
        }
    }

    fn client(&self, run: RunId) -> Client {
        self.running[&run].client
    }

    fn end(&mut self, run: RunId, outcome: &Outcome) {
        let Running { client, met_a_writer, .. } = self.running.remove(&run).unwrap();
        match outcome {
            Outcome::Succeeded => self.succeeded.add(client),
            Outcome::Expired => {
                self.expired.add(client);
                self.expired_beside_a_writer += usize::from(met_a_writer);
            }
            Outcome::GaveUp(reason) => {
                self.gave_up.add(client);
                if !matches!(client, Client::UnwrappedApply(_)) {
                    self.excuses.push(format!("run {run} ({client:?}) gave up: {}", reason.trim()));
                }
            }
            Outcome::Void => self.void.add(client),
            Outcome::Killed => self.killed.add(client),
            Outcome::Failed(_) => self.failures += 1,
        }
    }

    /// A run that lacks any of these proves less than it claims.
    pub fn missing(&self, store: StoreKind, acquisitions: usize) -> Vec<String> {
        let is_cloud = store == StoreKind::Cloud;
        let needs = [
            (self.acquisitions < acquisitions, "enough acquisitions"),
            (self.stopped.total() == 0, "a SIGSTOP"),
            (self.killed.total() == 0, "a SIGKILL"),
            (self.expired.total() == 0, "a reader that lost its lock"),
            (self.void.total() == 0, "an optimistic read that was void"),
            (is_cloud && self.expired_beside_a_writer == 0, "a reader that overlapped a writer"),
            (is_cloud && self.forced == 0, "a forced unlock"),
            (is_cloud && self.landed_late == 0, "a late request that the store accepted"),
        ];
        let unmet = needs.iter().filter(|(unmet, _)| *unmet).map(|(_, what)| (*what).to_owned());
        let clients = Client::all().filter(|client| !self.succeeded.has(*client));
        let faults = Fault::ALL.into_iter().filter(|fault| is_cloud && !self.faults.has(*fault));
        let clients = clients.map(|client| format!("a successful {client:?}"));
        unmet.chain(clients).chain(faults.map(|fault| format!("{fault:?}"))).collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: [(_, &dyn fmt::Display); 13] = [
            ("acquisitions", &self.entered),
            ("faults injected", &self.faults),
            ("late requests accepted", &self.landed_late),
            ("stale deletes withheld", &self.withheld),
            ("state writes seen", &self.stored),
            ("SIGSTOP", &self.stopped),
            ("SIGKILL", &self.killed),
            ("locks lost and reported", &self.expired),
            ("  with a writer inside", &self.expired_beside_a_writer),
            ("void and reported", &self.void),
            ("gave up", &self.gave_up),
            ("forced unlocks", &self.forced),
            ("digests repaired", &self.digests_repaired),
        ];
        rows.iter().try_for_each(|(name, value)| writeln!(f, "  {name:<25}{value}"))?;
        self.excuses.iter().try_for_each(|excuse| writeln!(f, "  {excuse}"))
    }
}

#[derive(Clone)]
struct Counts<K>(Vec<(K, usize)>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: PartialEq> Counts<K> {
    fn add(&mut self, key: K) {
        match self.0.iter_mut().find(|(known, _)| *known == key) {
            Some((_, count)) => *count += 1,
            None => self.0.push((key, 1)),
        }
    }

    fn has(&self, key: K) -> bool {
        self.0.iter().any(|(known, _)| *known == key)
    }

    fn total(&self) -> usize {
        self.0.iter().map(|(_, count)| count).sum()
    }
}

impl<K: PartialEq + fmt::Debug> fmt::Display for Counts<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts: Vec<_> = self.0.iter().map(|(key, n)| format!("{key:?} {n}")).collect();
        parts.sort();
        let colon = if parts.is_empty() { "" } else { ": " };
        write!(f, "{}{colon}{}", self.total(), parts.join(", "))
    }
}
