//! Session channels, each of which runs one command. sshd limits their number per connection (`MaxSessions`),
//! and does not report the limit.

use std::{sync::Arc, time::Duration};

use russh::{ChannelReadHalf, ChannelWriteHalf, client::Msg};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout},
};

use super::connection::Connection;
use crate::model::{Error, Result};

/// If no session opens or closes for this long, waiting for a free one may be a deadlock.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
/// sshd frees a session shortly after it closes, without notifying the client, so opening is retried.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Session {
    pub reader: ChannelReadHalf,
    pub writer: Arc<ChannelWriteHalf<Msg>>,
    pub connection: Arc<Connection>,
    slot: Option<OwnedSemaphorePermit>,
}

impl Session {
    /// Opens a session, queueing behind earlier callers. Returns `None` if the connection is full and no
    /// session has opened or closed for `STALL_TIMEOUT`.
    pub async fn open(connection: &Arc<Connection>) -> Result<Option<Self>> {
        let slots = &connection.slots;
        let is_queue_empty = slots.queue.try_lock().is_ok();
        if is_queue_empty && let Some(session) = Self::try_open(connection).await? {
            return Ok(Some(session));
        }
        let _queue_guard = slots.queue.lock().await;
        loop {
            let mut changes = slots.last_change.subscribe();
            if let Some(session) = Self::try_open(connection).await? {
                return Ok(Some(session));
            }
            if slots.last_change.borrow().elapsed() > STALL_TIMEOUT {
                break;
            }
            timeout(RETRY_INTERVAL, changes.changed()).await.ok();
        }
        if slots.ever_opened.get().is_none() {
            return Err(Error::new(
                format!("{} accepts the login but runs no commands", connection.settings.label()),
                "set `MaxSessions` above 0 in the machine's sshd_config",
            ));
        }
        Ok(None)
    }

    /// Returns `None` if all slots are in use or the server rejects the channel.
    async fn try_open(connection: &Arc<Connection>) -> Result<Option<Self>> {
        let Ok(slot) = connection.slots.permits.clone().try_acquire_owned() else { return Ok(None) };
        let task_connection = connection.clone();
        // Open the channel in a task, so that the channel is still closed if the caller is cancelled first.
        let open_task = tokio::spawn(async move {
            let (reader, writer) = task_connection.handle.channel_open_session().await?.split();
            task_connection.slots.ever_opened.get_or_init(|| ());
            task_connection.slots.last_change.send_replace(Instant::now());
            Ok(Self { reader, writer: Arc::new(writer), connection: task_connection, slot: Some(slot) })
        });
        match open_task.await {
            Ok(Ok(session)) => Ok(Some(session)),
            Ok(Err(russh::Error::ChannelOpenFailure(_))) => Ok(None),
            _ => Err(connection.connection_lost_error()),
        }
    }
}

/// Closes the channel, which russh does not do on drop.
impl Drop for Session {
    fn drop(&mut self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (writer, connection, slot) = (self.writer.clone(), self.connection.clone(), self.slot.take());
        runtime.spawn(async move {
            writer.close().await.ok();
            drop(slot);
            connection.slots.last_change.send_replace(Instant::now());
        });
    }
}
