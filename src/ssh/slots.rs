//! The count of sessions on one connection, and the queue of callers that wait for one.

use std::sync::{Arc, OnceLock};

use tokio::{
    sync::{Mutex, Semaphore, watch},
    time::Instant,
};

/// sshd's default `MaxSessions`. A server with a lower limit rejects the extra channels.
const MAX_SESSIONS: usize = 10;

pub(super) struct SessionSlots {
    /// One permit for each session that may still be opened.
    pub permits: Arc<Semaphore>,
    /// Held by the caller at the head of the queue, so that callers get sessions in order.
    pub queue: Mutex<()>,
    /// When a session last opened or closed.
    pub last_change: watch::Sender<Instant>,
    /// Set once the server has accepted any session.
    pub ever_opened: OnceLock<()>,
}

impl SessionSlots {
    pub fn new() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(MAX_SESSIONS)),
            queue: Mutex::default(),
            last_change: watch::Sender::new(Instant::now()),
            ever_opened: OnceLock::new(),
        }
    }
}
