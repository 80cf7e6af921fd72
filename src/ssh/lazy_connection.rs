//! Connects to a target on demand, through any jump hosts or ProxyCommand, and reconnects after a disconnect.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, Weak},
};

use futures::{
    FutureExt,
    future::{self, BoxFuture},
};
use tokio::sync::{Mutex, OnceCell, Semaphore};

use super::{
    SecretPrompter, Stream,
    connection::{Connection, ForwardResult},
    credentials::Credentials,
    deadline::Deadline,
    settings::Settings,
    target::Target,
    transport,
};
use crate::{
    inventory::SecretRef,
    model::{Context, Error, Result, Secret},
};

const MAX_CONCURRENT_HANDSHAKES: u32 = 64;
/// A ProxyCommand usually logs in to one gateway, and sshd drops logins beyond ten concurrent ones.
const MAX_CONCURRENT_PROXY_HANDSHAKES: u32 = 8;
/// The maximum number of concurrent `ssh -G` processes.
const MAX_CONCURRENT_RESOLVERS: usize = 8;
const MAX_JUMP_HOSTS: usize = 16;

/// The state that all connections of a run share.
pub(super) struct ConnectorState {
    pub credentials: Arc<Credentials>,
    jump_hosts: Mutex<BTreeMap<Target, Weak<LazyConnection>>>,
    handshake_permits: Semaphore,
    resolver_permits: Semaphore,
}

impl ConnectorState {
    pub fn new(secrets: BTreeMap<SecretRef, Secret>, prompter: Arc<dyn SecretPrompter>) -> Self {
        Self {
            credentials: Arc::new(Credentials::new(secrets, prompter)),
            jump_hosts: Mutex::default(),
            handshake_permits: Semaphore::new(MAX_CONCURRENT_HANDSHAKES as usize),
            resolver_permits: Semaphore::new(MAX_CONCURRENT_RESOLVERS),
        }
    }

    async fn get_jump_host(self: &Arc<Self>, target: Target) -> Arc<LazyConnection> {
        let mut jump_hosts = self.jump_hosts.lock().await;
        jump_hosts.get(&target).and_then(Weak::upgrade).unwrap_or_else(|| {
            let hop = LazyConnection::new(target.clone(), self);
            jump_hosts.insert(target, Arc::downgrade(&hop));
            hop
        })
    }
}

type ConnectAttempt = future::Shared<BoxFuture<'static, Result<Arc<Connection>>>>;

/// A connection to one target that is opened on first use.
pub(super) struct LazyConnection {
    target: Target,
    shared: Arc<ConnectorState>,
    route: OnceCell<Route>,
    last_attempt: Mutex<Option<ConnectAttempt>>,
    password_rejected: OnceLock<()>,
}

/// A target's resolved settings, and the jump host to connect through.
struct Route {
    settings: Arc<Settings>,
    via: Option<Arc<LazyConnection>>,
}

impl LazyConnection {
    pub fn new(target: Target, shared: &Arc<ConnectorState>) -> Arc<Self> {
        Arc::new(Self {
            target,
            shared: shared.clone(),
            route: OnceCell::new(),
            last_attempt: Mutex::default(),
            password_rejected: OnceLock::new(),
        })
    }

    /// Returns the open connection, or connects. Concurrent callers share one attempt, so an unreachable
    /// machine costs only one timeout.
    pub async fn get_or_connect(self: &Arc<Self>) -> Result<Arc<Connection>> {
        let mut last_attempt = self.last_attempt.lock().await;
        last_attempt.take_if(|attempt| {
            let result = attempt.clone().now_or_never();
            result.is_some_and(|result| !result.is_ok_and(|connection| !connection.handle.is_closed()))
        });
        let attempt = last_attempt.get_or_insert_with(|| self.clone().spawn_attempt()).clone();
        drop(last_attempt);
        attempt.await
    }

    /// Connects in a separate task, so that the attempt continues if the caller that started it is cancelled.
    fn spawn_attempt(self: Arc<Self>) -> ConnectAttempt {
        let task = tokio::spawn(async move { self.connect().await.map(Arc::new) });
        task.map(|result| result.or_internal_error("the task that opens the SSH connection failed")?)
            .boxed()
            .shared()
    }

    async fn resolve_route(&self) -> Result<&Route> {
        let resolve = async || {
            let _permit = self.shared.resolver_permits.acquire().await;
            let settings = Arc::new(Settings::resolve(&self.target).await?);
            let via = match settings.jump_hosts() {
                Some(chain) => Some(self.shared.get_jump_host(self.target.last_jump_host(chain)?).await),
                None => None,
            };
            Ok(Route { settings, via })
        };
        self.route.get_or_try_init(resolve).await
    }

    /// Fails if the jump hosts form a cycle, which would deadlock.
    async fn check_no_jump_cycle(&self) -> Result<()> {
        let mut hop = self;
        for _ in 0..=MAX_JUMP_HOSTS {
            match &hop.resolve_route().await?.via {
                Some(via) => hop = via,
                None => return Ok(()),
            }
        }
        Err(Error::new(
            format!("the jump hosts for {} form a cycle", self.target.host),
            "set `ProxyJump none` for the first jump host in the SSH configuration",
        ))
    }

    async fn connect(&self) -> Result<Connection> {
        self.check_no_jump_cycle().await?;
        let Route { settings, via } = self.resolve_route().await?;
        let jump_host = match via {
            Some(hop) => Some(hop.get_or_connect().await?),
            None => None,
        };
        let command = settings.proxy_command();
        // Acquire the permits only after the jump host is connected, because its handshake needs permits too.
        let permit_count =
            if command.is_some() { MAX_CONCURRENT_HANDSHAKES / MAX_CONCURRENT_PROXY_HANDSHAKES } else { 1 };
        let _permit = self.shared.handshake_permits.acquire_many(permit_count).await;

        let (proxy_stream, proxy_stderr) =
            command.as_deref().map(transport::spawn_proxy_command).transpose()?.unzip();
        let deadline = Deadline::after(settings.connect_timeout());
        let handshake = async {
            let stream = match (proxy_stream, &jump_host) {
                (Some(stream), _) => stream,
                (None, Some(jump_host)) => connect_through_jump_host(jump_host, settings).await?,
                (None, None) => transport::connect_tcp(settings).await?,
            };
            let credentials = &self.shared.credentials;
            Connection::establish(stream, settings, credentials, &deadline, &self.password_rejected).await
        };
        let result = deadline.run_until_expired(handshake).await.unwrap_or_else(|| {
            let timeout_seconds = settings.connect_timeout().as_secs();
            Err(transport::unreachable_error(settings)
                .with_detail(format!("timed out after {timeout_seconds} s")))
        });
        match (result, proxy_stderr) {
            (Err(error), Some(proxy_stderr)) if error.is_transient => {
                let detail = format!("{}\n{}", error.detail, proxy_stderr.read_text().await);
                let fix =
                    "check the ProxyCommand in the SSH configuration, and that the machine is on".into();
                Err(Error { fix, ..error.with_detail(detail.trim()) })
            }
            (result, _) => result,
        }
    }
}

async fn connect_through_jump_host(
    jump_host: &Arc<Connection>,
    destination: &Settings,
) -> Result<Box<dyn Stream>> {
    let label = jump_host.settings.label();
    match jump_host.forward_tcp(&destination.host, destination.port, destination.connect_timeout()).await? {
        ForwardResult::Open(stream) => Ok(stream),
        ForwardResult::Unreachable => Err(transport::unreachable_error(destination)
            .with_detail(format!("{label} could not connect to that address"))),
        ForwardResult::Forbidden => Err(Error::new(
            format!("{label} does not allow connections to {}", destination.label()),
            "allow them in the jump host's sshd (AllowTcpForwarding, PermitOpen), or use a ProxyCommand",
        )),
    }
}
