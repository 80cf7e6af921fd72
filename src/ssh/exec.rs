//! Writes a script and its input to a started shell while reading the output, so that neither blocks the
//! other.

use std::{
    future::pending,
    io::{self, Read},
};

use bytes::{Bytes, BytesMut};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    task::{JoinHandle, spawn_blocking},
};

use super::{
    Input,
    shell::{Shell, ShellEvent},
};
use crate::model::{Context, Error, Result};

const CHUNK_BYTES: usize = 256 << 10;

type ChunkStream = BoxStream<'static, Result<Bytes>>;
pub(super) type Sink<'a> = &'a mut (dyn AsyncWrite + Send + Unpin);

fn stream_input(input: Input) -> ChunkStream {
    match input {
        Input::None => stream::empty().boxed(),
        Input::Reader(reader) => read_ahead(reader),
        Input::Stream(reader) => stream::try_unfold((reader, BytesMut::new()), read_async_chunk).boxed(),
    }
}

async fn read_async_chunk<R: AsyncRead + Unpin>(
    (mut reader, mut buffer): (R, BytesMut),
) -> Result<Option<(Bytes, (R, BytesMut))>> {
    if buffer.capacity() < CHUNK_BYTES / 4 {
        buffer.reserve(CHUNK_BYTES);
    }
    let byte_count = reader.read_buf(&mut buffer).await?;
    Ok((byte_count > 0).then(|| (buffer.split().freeze(), (reader, buffer))))
}

/// Reads `reader` one chunk ahead, directly into the buffers that are sent. tokio's `File` would add a copy.
fn read_ahead(reader: impl Read + Send + 'static) -> ChunkStream {
    stream::try_unfold(spawn_chunk_read(reader), async |read_task| {
        let (chunk, reader) =
            read_task.await.or_internal_error("the task that reads a script's input failed")??;
        Ok::<_, Error>((!chunk.is_empty()).then(|| (chunk, spawn_chunk_read(reader))))
    })
    .boxed()
}

fn spawn_chunk_read<R: Read + Send + 'static>(mut reader: R) -> JoinHandle<io::Result<(Bytes, R)>> {
    spawn_blocking(move || {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
        Ok((chunk.into(), reader))
    })
}

/// Sends `script` and then `input` to `shell`, copies the output to the sinks, and returns the exit status.
pub(super) async fn run_script(
    mut shell: Shell,
    script: Bytes,
    input: Input,
    stdout: Sink<'_>,
    stderr: Sink<'_>,
) -> Result<u32> {
    let writer = shell.session.writer.clone();
    let write_input = async {
        let mut chunks = stream::iter([Ok(script)]).chain(stream_input(input));
        // A write fails only when the connection is lost, which `read_output` reports.
        while let Some(chunk) = chunks.try_next().await?
            && writer.data_bytes(chunk).await.is_ok()
        {}
        writer.eof().await.ok();
        pending().await
    };
    let read_output = async {
        loop {
            match shell.next_event().await? {
                ShellEvent::Stdout(data) => write_and_flush(stdout, &data).await?,
                ShellEvent::Stderr(data) => write_and_flush(stderr, &data).await?,
                ShellEvent::Eof => {}
                ShellEvent::Exited(status) => return Ok(status),
            }
        }
    };
    tokio::select! {
        input_error = write_input => input_error,
        status = read_output => status,
    }
}

async fn write_and_flush(sink: Sink<'_>, data: &[u8]) -> Result<()> {
    sink.write_all(data).await?;
    Ok(sink.flush().await?)
}
