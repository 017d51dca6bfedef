//! The framing that all our sockets share: each message is one line of JSON, with a size limit.

use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::net::UnixStream;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

const MAX_FRAME_BYTES: u64 = 1 << 20;
const END: u8 = b'\n';

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = serde_json::to_vec(message)?;
    frame.push(END);
    if frame.len() as u64 > MAX_FRAME_BYTES {
        return Err(io::Error::other("the message is larger than the limit of 1 MiB"));
    }
    Ok(frame)
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> Option<T> {
    serde_json::from_slice(frame).ok()
}

/// The length of the first frame in `bytes`, or of all the bytes if that frame is unfinished.
pub fn frame_length(bytes: &[u8]) -> usize {
    bytes.iter().position(|byte| *byte == END).map_or(bytes.len(), |at| at + 1)
}

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

/// Returns `None` if the peer has gone, or has sent something that is not a `T`.
pub fn receive<T: DeserializeOwned>(stream: &mut impl BufRead) -> Option<T> {
    let mut frame = Vec::new();
    stream.take(MAX_FRAME_BYTES).read_until(END, &mut frame).ok()?;
    decode(&frame)
}

/// Returns `None` once the peer has gone.
pub async fn read_frame(stream: &mut (impl AsyncBufRead + Unpin)) -> Option<Vec<u8>> {
    let mut frame = Vec::new();
    let length = stream.take(MAX_FRAME_BYTES).read_until(END, &mut frame).await.ok()?;
    (length > 0).then_some(frame)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_message_that_can_be_sent_is_received() {
        let largest = "x".repeat((1 << 20) - 3);
        let bytes = [encode(&largest).unwrap(), encode(&"two\nlines").unwrap()].concat();
        let mut stream = bytes.as_slice();
        assert_eq!(receive(&mut stream), Some(largest.clone()));
        assert_eq!(receive(&mut stream), Some("two\nlines".to_owned()));
        assert!(encode(&(largest + "x")).is_err());
    }
}
