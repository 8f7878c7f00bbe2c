//! Getting the lock, waiting for it, and giving it back.

use std::time::Duration;

use tflatch_protocol::{Action, Answer, Errand, Failure, Goal, NativeOp, Style};

use crate::site::{LEASE, Site, is_granted, lock, unlock};

#[test]
fn plans_share_and_an_apply_comes_between_them_in_order() {
    for mut site in Site::all() {
        site.grant("r1");
        site.grant("r2");
        assert!(site.store.locks.iter().all(|lock| lock.is_shared()));
        assert_eq!([site.refuse("w"), site.refuse("r3")], [("r1".into(), 1), ("r1".into(), 2)]);
        assert_eq!(site.visit(&[unlock("r1"), unlock("r2")]), [Answer::Released, Answer::Released]);
        assert_eq!(site.refuse("r3"), ("w".into(), 1));

        site.wait(3);
        assert_eq!(site.ask(lock("w")), Answer::Granted { waited: Duration::from_secs(3) });
        assert_eq!((site.tenant(), site.refuse("r3")), (Some("w".into()), ("w".into(), 1)));
        assert_eq!(site.ask(unlock("w")), Answer::Released);
        assert!(site.is_free() && site.tenant().is_none());
        site.grant("r3");
        assert_eq!(site.ask(unlock("r3")), Answer::Released);
        assert!(site.is_free() && site.ledger().is_idle());
    }
}

#[test]
fn a_repeated_request_changes_nothing() {
    for mut site in Site::all() {
        for id in ["r", "w"] {
            assert!(site.visit(&[lock(id), lock(id)]).iter().all(is_granted));
            let before = site.survey();
            let again = site.ask(lock(id));
            assert!(if id == "r" { is_granted(&again) } else { again == Answer::Tenant });
            assert_eq!(site.survey(), before);
            assert_eq!(site.visit(&[unlock(id), unlock(id)]), [Answer::Released, Answer::Released]);
            assert_eq!(site.ask(unlock(id)), Answer::Released);
        }
    }
}

#[test]
fn an_id_is_spent_and_its_unlock_is_remembered_for_five_minutes() {
    for id in ["r", "w"] {
        let mut site = Site::new(&[Style::Record]);
        site.grant(id);
        site.ask(unlock(id));
        site.wait(299);
        assert_eq!(site.visit(&[lock(id), unlock(id)]), [Answer::Spent, Answer::Released]);
        assert!(site.is_free());
        site.wait(1);
        let answers = site.visit(&[lock(id), unlock("never seen")]);
        assert!(is_granted(&answers[0]) && answers[1] == Answer::Unknown, "{answers:?}");
    }
}

#[test]
fn an_id_is_of_no_use_to_anybody_else() {
    let mut site = Site::new(&[Style::Record]);
    let reader = site.acquire(Goal::Read).unwrap();
    site.grant("r");
    site.refuse("w");
    let before = site.survey();
    let by_another = |errand| Errand { user: "another".into(), ..errand };
    let errands = [
        by_another(lock("r")),
        by_another(unlock("r")),
        by_another(unlock("w")),
        Errand { id: "r".into(), ..lock("w") },
        Errand { id: reader.0.id().clone(), ..lock("r") },
        unlock(reader.0.id().as_str()),
        lock(site.native_id().as_str()),
    ];
    assert_eq!(site.visit(&errands), vec![Answer::Foreign; errands.len()]);
    assert_eq!(site.survey(), before);
}

#[test]
fn guests_and_all_other_clients_exclude_each_other() {
    for mut site in Site::all() {
        site.stock_locks();
        for id in ["r1", "w1"] {
            assert_eq!(site.refuse(id), ("an outsider".into(), 1));
            site.wait(4);
        }
        site.stock_frees();
        site.grant("w2");
        for goal in [Goal::Read, Goal::Write, Goal::Turn] {
            assert!(matches!(site.acquire(goal), Err(Failure::Locked(_))));
        }
        assert_eq!(site.ask(unlock("w2")), Answer::Released);
        let writer = site.acquire(Goal::Write).unwrap();
        assert_eq!(site.refuse("r2").0, writer.0.id().as_str());
    }
}

#[test]
fn a_waiter_keeps_its_place_for_as_long_as_stock_asks_again() {
    for delay in [0, 2] {
        let mut site = Site::new(&[Style::Record]);
        site.grant("r");
        site.refuse("w1");
        for pause in [1, 2, 4, 8, 16, 16, 16] {
            site.wait(pause + delay);
            // Whoever arrives removes those that have lapsed.
            site.refuse("w2");
            assert_eq!(site.refuse("w1").1, 1, "after {pause} s");
        }
        site.wait(20);
        assert_eq!((site.refuse("w2").1, site.refuse("w1").1), (1, 2));
        site.wait(18);
        site.refuse("w2");
        site.refuse("w3");
        assert_eq!(site.refuse("w1").1, 2, "one that has lapsed is past its short pauses");
    }
}

#[test]
fn one_that_asks_only_once_blocks_for_four_seconds_however_often_it_is_repeated() {
    let mut site = Site::new(&[Style::Record]);
    site.grant("r1");
    (0..3).for_each(|_| drop(site.refuse("w")));
    site.wait(3);
    site.refuse("r2");
    site.wait(1);
    site.grant("r2");
    assert_eq!(site.ask(unlock("w")), Answer::Unknown);
}

#[test]
fn a_waiter_can_give_up_its_place() {
    let mut site = Site::new(&[Style::Record]);
    site.grant("r1");
    site.refuse("w");
    assert_eq!(site.ask(unlock("w")), Answer::Released);
    site.grant("r2");
}

/// Stock could not remove a lock that was kept for a guest that never came back.
#[test]
fn a_guest_that_is_admitted_in_its_absence_keeps_its_place_and_no_native_lock() {
    for mut site in Site::all() {
        site.grant("w1");
        site.refuse("r-absent");
        site.ask(unlock("w1"));
        let reader = site.acquire(Goal::Read).unwrap();
        site.release(reader);
        assert!(site.is_free());
        site.grant("r2");
        assert_eq!(site.ask(unlock("r2")), Answer::Released);
        assert!(site.is_free());
        assert_eq!(site.refuse("w2"), ("r-absent".into(), 1));
        site.grant("r-absent");
    }
}

#[test]
fn a_guest_that_gets_only_the_first_native_lock_keeps_neither() {
    for id in ["r", "w"] {
        let mut site = Site::new(&[Style::Record; 2]);
        site.store.locks[1].take_as_stock(&"stock".into());
        for _ in 0..2 {
            assert_eq!(site.refuse(id), ("an outsider".into(), 1));
            assert_eq!(site.store.locks[0].owner(), None);
        }
    }
}

#[test]
fn an_unlock_is_not_confirmed_until_the_native_lock_is_free() {
    let releases = |a: &Action| matches!(a, Action::Native { op: NativeOp::Release(_), .. });
    for (mut site, id) in ["r", "w"].into_iter().flat_map(|id| Site::all().map(|site| (site, id))) {
        site.grant(id);
        let mut dying = site.start(&[unlock(id)]);
        site.step_until(&mut dying, releases);
        assert_eq!(site.visit(&[unlock(id), lock("r-next")]), [Answer::Again, Answer::Again]);
        site.wait(LEASE);
        assert_eq!(site.ask(unlock(id)), Answer::Released);
        assert!(site.is_free());
    }
}

#[test]
fn of_two_attempts_for_one_writer_only_the_later_counts() {
    for mut site in Site::all() {
        let mut slow = site.start(&[lock("w")]);
        site.step_until(&mut slow, |a| matches!(a, Action::Native { .. }));
        site.step_until(&mut slow, |a| *a == Action::ReadLedger);
        let superseded = site.native_id();
        site.grant("w");
        assert!(is_granted(&site.finish(slow)[0]));
        assert_ne!(site.native_id(), superseded);
        assert_eq!(site.tenant().as_deref(), Some("w"));
    }
}

#[test]
fn a_visit_that_was_superseded_does_not_take_the_attempt_back() {
    let reads_a_lock = |a: &Action| matches!(a, Action::Native { .. });
    let mut site = Site::new(&[Style::Record]);
    let mut earlier = site.start(&[lock("w")]);
    site.step_until(&mut earlier, reads_a_lock);
    let mut later = site.start(&[lock("w")]);
    site.step_until(&mut later, reads_a_lock);
    site.step_until(&mut later, |a| *a == Action::ReadLedger);
    assert_eq!(site.finish(earlier), [Answer::Again]);
    assert!(is_granted(&site.finish(later)[0]));
}

#[test]
fn a_pause_for_stock_holds_readers_back_without_refusing_them() {
    let mut site = Site::new(&[Style::Record]);
    site.grant("r1");
    site.wait(600);
    assert_eq!(site.ask(lock("r2")), Answer::Paused);
    site.ask(unlock("r1"));
    for _ in 0..21 {
        assert!(site.ask(lock("r2")) == Answer::Paused && site.is_free());
        site.wait(1);
    }
    site.grant("r2");
}
