//! The wrapper's own behaviour, which does not depend on the backend.

mod arguments;
mod drop_in;
mod failures;
mod guards;
mod inputs;
mod messages;
mod outages;
mod pipelines;
mod review;
mod signals;
mod terminal;
mod waiting;

use libtest_mimic::Trial;
use tflatch_tests::project::{Project, Tool};
use tflatch_tests::sites::s3;

pub fn trials() -> Vec<Trial> {
    let modules = [
        arguments::trials,
        drop_in::trials,
        failures::trials,
        guards::trials,
        inputs::trials,
        messages::trials,
        outages::trials,
        pipelines::trials,
        review::trials,
        signals::trials,
        terminal::trials,
        waiting::trials,
    ];
    modules.into_iter().flat_map(|trials| trials()).collect()
}

/// Unlike a local lock, this one stays if nobody releases it.
async fn on_s3(tool: Tool) -> Project {
    Project::init(s3::site(s3::Service::main(), s3::Locks::File).await, tool).await
}

/// The id in the native lock that is held.
async fn native_id(project: &Project) -> String {
    let record = project.site.raw.native_locks("default").await.remove(0);
    serde_json::from_str::<serde_json::Value>(&record).unwrap()["ID"].as_str().unwrap().to_owned()
}
