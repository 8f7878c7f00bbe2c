//! Holds that end against their guest's will.

use tflatch_protocol::{Action, Answer, Event, Goal, NativeOp, Style};

use crate::site::{MAX_AGE, Site, is_granted, lock, unlock};

fn assert_lost(site: &mut Site, id: &str) {
    assert_ne!(site.tenant().as_deref(), Some(id));
    for _ in 0..2 {
        assert_eq!(site.ask(unlock(id)), Answer::Lost, "{id} on {:?}", site.layout);
        assert_eq!(site.ask(lock(id)), Answer::Spent);
    }
}

#[test]
fn a_shared_hold_ends_at_its_maximum_age_whether_or_not_anybody_waits() {
    for someone_waits in [false, true] {
        let mut site = Site::new(&[Style::Record]);
        site.grant("r1");
        site.grant("r2");
        site.wait(MAX_AGE - 1);
        assert_eq!(site.ask(unlock("r1")), Answer::Released);
        // A copy of its request prolongs nothing.
        site.grant("r2");
        site.wait(1);
        if someone_waits {
            site.grant("w");
        }
        assert_lost(&mut site, "r2");
        assert_eq!(site.is_free(), !someone_waits);
    }
}

#[test]
fn an_exclusive_hold_never_ends_but_comes_to_look_stale() {
    for mut site in Site::all() {
        site.grant("w");
        for (hours, is_stale) in [(5, false), (100, true)] {
            site.wait(hours * 3600);
            assert_eq!(site.refuse("r"), ("w".into(), 1));
            let survey = site.survey();
            let record = survey.native[0].as_ref().unwrap().record.as_ref().unwrap();
            assert_eq!(survey.is_stale(record), is_stale);
            assert_eq!(record.reason(), "Taken through tflatch serve with the id w");
        }
        assert_eq!(site.ask(unlock("w")), Answer::Released);
    }
}

#[test]
fn tflatch_forces_a_guest_out_by_its_own_id_or_by_the_native_one() {
    for (id, by_native_id) in [("r", false), ("r", true), ("w", false), ("w", true)] {
        for mut site in Site::all() {
            site.grant(id);
            site.force_unlock(&if by_native_id { site.native_id() } else { id.into() });
            assert!(site.is_free() && site.ledger().is_idle());
            site.grant("w-next");
            assert_lost(&mut site, id);
            assert_eq!(site.tenant().as_deref(), Some("w-next"));
        }
    }
}

#[test]
fn forcing_one_reader_or_waiter_spares_the_others() {
    let mut site = Site::new(&[Style::Record]);
    site.visit(&[lock("r1"), lock("r2"), lock("w1"), lock("w2")]);
    site.force_unlock(&"r1".into());
    site.force_unlock(&"w1".into());
    assert_eq!((site.refuse("w2").1, site.ask(lock("w1"))), (1, Answer::Spent));
    assert_eq!(site.visit(&[unlock("r1"), unlock("r2")]), [Answer::Lost, Answer::Released]);
}

#[test]
fn a_guest_that_stock_forced_out_finds_out_whoever_comes_next() {
    for id in ["r", "w"] {
        for next in ["nobody", "stock", "library", "r-next"] {
            for mut site in Site::all() {
                site.grant(id);
                site.stock_frees();
                match next {
                    "nobody" => {}
                    "stock" => site.stock_locks(),
                    "library" => drop(site.acquire(Goal::Read).unwrap()),
                    guest => site.grant(guest),
                }
                assert_lost(&mut site, id);
                assert_eq!(site.is_free(), next == "nobody", "{id}, then {next}");
                if next == "r-next" {
                    assert_eq!(site.ask(unlock(next)), Answer::Released);
                }
            }
        }
    }
}

#[test]
fn a_tenant_that_stock_forced_out_blocks_nobody_and_is_removed() {
    for mut site in Site::all() {
        site.grant("w");
        // Long enough for a pause to be due.
        site.wait(700);
        site.stock_frees();
        let reader = site.acquire(Goal::Read).unwrap();
        site.release(reader);
        assert!(site.ledger().is_idle());
    }
}

#[test]
fn a_late_request_for_its_lock_does_not_bring_a_tenant_back() {
    let mut site = Site::new(&[Style::Record]);
    let mut visit = site.start(&[lock("w")]);
    site.step_until(&mut visit, |a| matches!(a, Action::Native { op: NativeOp::Put { .. }, .. }));
    let retry = visit.0.step(Default::default(), Event::Failed { transient: true });
    let late = std::mem::replace(&mut visit.1, retry);
    assert!(is_granted(&site.finish(visit)[0]));
    let id = site.native_id();

    site.stock_frees();
    site.answer(&late);
    assert_eq!(site.native_id(), id);
    assert_lost(&mut site, "w");
    assert!(site.is_free());
}

#[test]
fn a_reader_of_a_new_state_holds_no_native_lock_and_fails_if_a_state_appears() {
    for mut site in Site::all() {
        site.store.has_state = false;
        assert!(site.visit(&[lock("r1"), lock("r2"), lock("r3")]).iter().all(is_granted));
        assert!(site.is_free());
        assert_eq!(site.ask(unlock("r1")), Answer::Released);
        site.store.has_state = true;
        assert_lost(&mut site, "r2");
        site.grant("r4");
        assert_lost(&mut site, "r3");
        assert_eq!(site.ask(unlock("r4")), Answer::Released);
    }
}

#[test]
fn a_visit_that_found_no_state_spares_those_who_have_found_one_since() {
    let mut site = Site::new(&[Style::Record]);
    site.store.has_state = false;
    let mut slow = site.start(&[lock("r1")]);
    site.step_until(&mut slow, |action| matches!(action, Action::Native { .. }));
    site.store.has_state = true;
    site.grant("r2");
    assert_eq!(site.finish(slow), [Answer::Again]);
    assert_eq!(site.ask(unlock("r2")), Answer::Released);
}
