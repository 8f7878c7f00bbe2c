//! From a request to its handler: who asks, about which state, and for what.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, header};
use tflatch::Interrupt;
use tflatch_backend::desk::{Desk, Rules};

use crate::audit::{Audit, Record};
use crate::desks::Desks;
use crate::metrics::Metrics;
use crate::operations::{self, Probe};
use crate::refusal::Refusal;
use crate::tab::Tab;
use crate::target::Target;
use crate::users::{Role, User, Users};
use crate::{guard, locking, states};

/// What all requests share.
pub(crate) struct Service {
    pub(crate) desks: Desks,
    pub(crate) users: Users,
    pub(crate) rules: Arc<Rules>,
    pub(crate) interrupt: Interrupt,
    pub(crate) allow_blind_unlock: bool,
    pub(crate) max_state_bytes: u64,
    pub(crate) audit: Audit,
    pub(crate) metrics: Metrics,
    pub(crate) probe: Probe,
    /// Kept only by a private server.
    pub(crate) tab: Option<Tab>,
}

impl Service {
    pub(crate) fn identify(&self, request: &Parts) -> Result<Arc<User>, Refusal> {
        if self.users.is_empty() {
            guard::refuse_foreigners(request)?;
        }
        self.users.identify(request.headers.get(header::AUTHORIZATION)).ok_or_else(|| {
            let reason =
                "the user or the token is wrong. Set TF_HTTP_USERNAME and TF_HTTP_PASSWORD.";
            Refusal::new(StatusCode::UNAUTHORIZED, reason)
        })
    }

    pub(crate) fn refuse_if_stopping(&self) -> Result<(), Refusal> {
        match self.interrupt.is_stopped() {
            true => Err(Refusal::unavailable("the server is stopping")),
            false => Ok(()),
        }
    }
}

/// One request about one state, from a user who may at least read that.
pub(crate) struct Call {
    pub(crate) service: Arc<Service>,
    pub(crate) user: Arc<User>,
    pub(crate) target: Target,
    pub(crate) desk: Arc<Desk>,
    pub(crate) peer: SocketAddr,
    pub(crate) query: String,
    pub(crate) headers: HeaderMap,
}

impl Call {
    fn new(
        service: Arc<Service>,
        peer: SocketAddr,
        request: Parts,
        record: &mut Record,
    ) -> Result<Self, Refusal> {
        let user = service.identify(&request)?;
        record.note("user", user.name.as_str());
        let target = Target::parse(request.uri.path(), service.desks.have_names())?;
        record.note("state", target.path());
        require(&user, Role::Read, &target)?;
        let desk = service.desks.desk(&target)?;
        let query = request.uri.query().unwrap_or_default().to_owned();
        Ok(Self { service, user, target, desk, peer, query, headers: request.headers })
    }

    pub(crate) fn require(&self, role: Role) -> Result<(), Refusal> {
        require(&self.user, role, &self.target)
    }
}

fn require(user: &User, role: Role, target: &Target) -> Result<(), Refusal> {
    if user.may(role, target) {
        return Ok(());
    }
    let reason =
        format!("{} lacks the role {role} on this state. Ask whoever runs the server.", user.name);
    Err(Refusal::new(StatusCode::FORBIDDEN, reason))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Read,
    Write,
    Lock,
    Unlock,
    Other,
}

impl Action {
    fn of(method: &Method) -> Self {
        match method.as_str() {
            "GET" => Self::Read,
            "POST" | "PUT" => Self::Write,
            "LOCK" => Self::Lock,
            "UNLOCK" => Self::Unlock,
            _ => Self::Other,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Lock => "lock",
            Self::Unlock => "unlock",
            Self::Other => "other",
        }
    }

    async fn perform(
        self,
        call: Call,
        body: Body,
        record: &mut Record,
    ) -> Result<Response, Refusal> {
        match self {
            Self::Read => return states::read(&call).await,
            Self::Write => states::write(&call, body, record).await?,
            Self::Lock => locking::lock(&call, body, record).await?,
            Self::Unlock => locking::unlock(&call, body, record).await?,
            Self::Other => {
                let reason =
                    "use GET, POST, LOCK or UNLOCK. To remove a state, delete its workspace.";
                return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, reason));
            }
        }
        Ok(StatusCode::OK.into_response())
    }
}

pub(crate) fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/healthz", get(operations::health))
        .route("/readyz", get(operations::readiness))
        .route("/metrics", get(operations::metrics))
        .fallback(state)
        .with_state(service)
}

async fn state(
    State(service): State<Arc<Service>>,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
) -> Response {
    let (action, work) = (Action::of(request.method()), service.rules.work.clone());
    let handle = async move {
        let is_audited = !matches!(action, Action::Read | Action::Other);
        let audit = if is_audited { service.audit.clone() } else { Audit::silent() };
        let (mut record, (head, body)) = (audit.record(action.name(), peer), request.into_parts());
        let outcome = match Call::new(service.clone(), peer, head, &mut record) {
            Ok(call) => action.perform(call, body, &mut record).await,
            Err(refusal) => Err(refusal),
        };
        record.close(&outcome);
        let response = outcome.into_response();
        service.metrics.count(action.name(), response.status());
        response
    };
    match action {
        // These run to their end even if the client hangs up, unlike a lock, which would then be stuck.
        Action::Write | Action::Unlock => {
            let stopped = |_| Refusal::unavailable("the server is stopping").into_response();
            work.spawn(handle).await.unwrap_or_else(stopped)
        }
        _ => handle.await,
    }
}
