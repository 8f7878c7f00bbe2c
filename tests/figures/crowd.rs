//! Many readers that arrive together, each a client of the library with its own connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use futures::future::join_all;
use tflatch::LockOptions;
use tflatch_tests::median;

use crate::rig::{Choice, Place, ROUNDS, heading};

pub async fn readers(choice: &Choice) {
    heading(
        "Readers that arrive together",
        &["32 are in", "Requests each", "320 are in", "Requests each"],
    );
    for place in choice.places() {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push(arrive(place, 32).await);
        }
        let (times, requests): (Vec<_>, Vec<_>) = rounds.into_iter().unzip();
        let (few, (many, many_requests)) = (median(times), arrive(place, 320).await);
        let grown = format!("{many:.1} s, {:.1}×", many / few);
        let [requests, many_requests] = [median(requests), many_requests].map(f64::round);
        place.row(&[&format!("{few:.2} s"), &requests, &grown, &many_requests]);
    }
}

/// The seconds until all hold the lock, and the requests of each until then.
async fn arrive(place: Place, count: usize) -> (f64, f64) {
    let rig = place.rig().await;
    let mut clients = Vec::new();
    rig.relay.pass_all();
    for _ in 0..count {
        clients.push(rig.client().await);
    }
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = requests.clone();
    rig.relay.intercept(move |_| {
        counted.fetch_add(1, Ordering::Relaxed);
        None
    });
    rig.delay();

    let (started, at_once) = (Instant::now(), LockOptions::new());
    let locks = join_all(clients.iter().map(|client| client.lock_shared(&at_once))).await;
    let figures =
        (started.elapsed().as_secs_f64(), requests.load(Ordering::Relaxed) as f64 / count as f64);
    rig.relay.pass_all();
    for lock in locks {
        lock.unwrap().release().await.unwrap();
    }
    figures
}
