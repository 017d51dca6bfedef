//! Serves the socket on which runs speak to the daemon. A run is a guest for as long as its line is open.

use super::access::Access;
use super::{Daemon, api, exports, upkeep};
use crate::link::control::LONGEST_MESSAGE;
use crate::link::daemon::{FromDaemon, Hello, ToDaemon};
use anyhow::Result;
use loopwarden_policies::Loaded;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};

pub async fn welcome(daemon: Arc<Daemon>, socket: UnixListener) {
    loop {
        match socket.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(host(daemon.clone(), stream))),
            // Most likely out of descriptors, which trying again at once would not cure.
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn receive(line: &mut BufReader<OwnedReadHalf>) -> Option<ToDaemon> {
    let mut message = Vec::new();
    line.take(LONGEST_MESSAGE).read_until(b'\n', &mut message).await.ok()?;
    serde_json::from_slice(&message).ok()
}

async fn send(line: &mut OwnedWriteHalf, message: &FromDaemon) -> Result<()> {
    Ok(line.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?)
}

async fn host(daemon: Arc<Daemon>, stream: UnixStream) -> Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    match receive(&mut reader).await {
        Some(ToDaemon::Hello(hello)) => {
            let complaint = admit(&daemon, *hello).err().map(|error| format!("{error:#}"));
            send(&mut writer, &FromDaemon::Welcome { complaint }).await?;
            daemon.state().guests += 1;
            while receive(&mut reader).await.is_some() {}
            daemon.state().guests -= 1;
        }
        Some(ToDaemon::MakeWay) if daemon.is_on_demand => daemon.leave.notify_one(),
        Some(ToDaemon::MakeWay) => {
            let address = daemon.state().port.as_ref().map(|port| format!(" on http://{}", port.address));
            let why = format!(
                "`loopwarden serve` is running already{}, as pid {}",
                address.unwrap_or_default(),
                std::process::id()
            );
            send(&mut writer, &FromDaemon::Refused(why)).await?;
        }
        None => {}
    }
    Ok(())
}

fn admit(daemon: &Arc<Daemon>, hello: Hello) -> Result<()> {
    let _span = tracing::info_span!("admit run", loopwarden.run = hello.run.as_str()).entered();
    hello.otlp.inspect(|target| exports::adopt(daemon, target));
    let policy = Loaded::thaw("", &hello.policy)?.policy;
    daemon.state().objectives.extend(policy.slo.0.iter().map(|objective| (objective.name.clone(), objective.clone())));
    if daemon.is_on_demand {
        upkeep::prune_soon(daemon, policy.retention);
    }
    if let Some(address) = policy.serve.listen.0.filter(|_| daemon.state().port.is_none()) {
        anyhow::ensure!(
            hello.token.is_some() == policy.serve.token.0.is_some(),
            "no port was opened without its token"
        );
        api::open(daemon, address.0, Access::new(&daemon.home, address.0, hello.token, &policy.serve.hosts)?)?;
    }
    Ok(())
}
