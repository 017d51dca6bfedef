//! Serves the daemon's socket. A run is a member of the fleet while its connection is open.

use super::access::Access;
use super::{Daemon, api, background, cluster, exports, fleet_driver, notifications, run_blocking};
use crate::ipc::daemon::{FromDaemon, Hello, Status, ToDaemon, Welcome};
use crate::ipc::framing;
use crate::notify::Channel;
use crate::store::ledger::outbox::ChannelOwner;
use anyhow::Result;
use loopwarden_policies::{Loaded, Policy};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::unbounded_channel;

pub async fn accept_connections(daemon: Arc<Daemon>, socket: UnixListener) {
    loop {
        match socket.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(handle_connection(daemon.clone(), stream))),
            // Probably out of descriptors, so an immediate retry would fail too.
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

/// Returns `None` once the connection has closed.
async fn receive(connection: &mut BufReader<OwnedReadHalf>) -> Option<ToDaemon> {
    loop {
        // A newer run may send messages that this daemon does not know.
        if let Some(message) = framing::decode(&framing::read_frame(connection).await?) {
            return Some(message);
        }
    }
}

async fn send(connection: &mut OwnedWriteHalf, message: &FromDaemon) -> Result<()> {
    Ok(connection.write_all(&framing::encode(message)?).await?)
}

async fn handle_connection(daemon: Arc<Daemon>, stream: UnixStream) -> Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    let answer = match receive(&mut reader).await {
        Some(ToDaemon::Hello(hello)) => return serve_run(&daemon, *hello, reader, writer).await,
        Some(ToDaemon::Shutdown) if daemon.is_on_demand => {
            daemon.shutdown.notify_one();
            return Ok(());
        }
        Some(ToDaemon::Shutdown) => {
            let address = daemon.state().address.map(|address| format!(" on http://{address}")).unwrap_or_default();
            let pid = std::process::id();
            FromDaemon::Refused(format!("`loopwarden serve` is running already{address}, as pid {pid}"))
        }
        Some(ToDaemon::Trip { name, why, until }) => {
            daemon.state().driver.fleet.memory.breakers.trip(&name, why, until);
            store_and_confirm(daemon.clone()).await
        }
        Some(ToDaemon::Reset(name)) if daemon.state().driver.fleet.reset_breaker(&name) => {
            store_and_confirm(daemon.clone()).await
        }
        Some(ToDaemon::Reset(name)) => {
            FromDaemon::Refused(format!("there is no breaker `{name}`; `loopwarden breakers` lists them"))
        }
        Some(ToDaemon::NotifierSecrets(runs)) => {
            let supply = move || {
                for (run, secrets) in runs {
                    daemon.registry.supply(&daemon.home, &run, secrets);
                }
                Ok(FromDaemon::KeepAlive)
            };
            run_blocking(supply).await?
        }
        Some(ToDaemon::AskStatus) => FromDaemon::Status(status(&daemon)),
        Some(ToDaemon::TestNotifiers { policy, credentials, directory }) => {
            send(&mut writer, &FromDaemon::KeepAlive).await?;
            let policy = Loaded::from_json("", &policy)?.policy;
            let mut channels =
                Channel::all(&policy, ChannelOwner::Run, directory.as_ref().map(|folder| folder.0.as_path()));
            for (channel, given) in channels.iter_mut().zip(credentials) {
                // `serve` reads the secrets of its own notifiers from its own environment.
                let own = daemon
                    .registry
                    .matching(|own| own.key.owner == ChannelOwner::Serve && own.notifier == channel.notifier)
                    .pop();
                channel.credentials =
                    own.map_or(given, |own| own.credentials.map_err(|why| format!("in `serve`, {why}")));
            }
            if channels.is_empty() {
                channels = daemon.registry.matching(|own| own.key.owner == ChannelOwner::Serve);
            }
            daemon.state().dependent_runs += 1;
            let results = crate::notify::send_test(&channels).await;
            daemon.state().dependent_runs -= 1;
            FromDaemon::Tested(results)
        }
        Some(ToDaemon::RunMessage(_)) | None => return Ok(()),
    };
    send(&mut writer, &answer).await
}

fn status(daemon: &Daemon) -> Status {
    let state = daemon.state();
    let problems = [
        (!daemon.is_policy_valid.load(Relaxed), "it has refused an edit to its policy"),
        (daemon.revision.borrow().is_none(), "it cannot read the ledger"),
        (daemon.is_disk_full.load(Relaxed), "its disk is full"),
    ];
    Status {
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        is_on_demand: daemon.is_on_demand,
        address: state.address,
        problems: problems.into_iter().filter(|(has_it, _)| *has_it).map(|(_, problem)| problem.to_owned()).collect(),
        cluster: state.cluster.clone(),
        cluster_problem: state.cluster_problem.clone(),
    }
}

/// A change to a breaker is on disk before the command is told that it succeeded.
async fn store_and_confirm(daemon: Arc<Daemon>) -> FromDaemon {
    match run_blocking(move || fleet_driver::store_memory(&daemon)).await {
        Ok(()) => FromDaemon::KeepAlive,
        Err(error) => FromDaemon::Refused(format!("{error:#}")),
    }
}

async fn serve_run(
    daemon: &Arc<Daemon>,
    hello: Hello,
    mut reader: BufReader<OwnedReadHalf>,
    mut writer: OwnedWriteHalf,
) -> Result<()> {
    let policy = Loaded::from_json("", &hello.policy)?.policy;
    let run = hello.member.run.clone();
    let dependents = usize::from(hello.is_needed);
    let (connection, mut outgoing) = unbounded_channel();
    daemon.state().driver.add_run(hello.member.clone(), policy.clone(), hello.is_admitted, connection.clone());
    daemon.state().dependent_runs += dependents;
    let shared = daemon.clone();
    let problem =
        run_blocking(move || apply_run_settings(&shared, hello, policy)).await.err().map(|error| format!("{error:#}"));
    let has_notifier = daemon.registry.serve_has_notifiers() == Some(true);
    let write_messages = async {
        let mut next = Some(FromDaemon::Welcome(Welcome { problem, has_notifier }));
        while let Some(message) = next
            && send(&mut writer, &message).await.is_ok()
        {
            next = outgoing.recv().await;
        }
        // The run's last messages may still be unread, so only the reader ends the connection.
        std::future::pending::<()>().await;
    };
    let listen = async {
        while let Some(ToDaemon::RunMessage(message)) = receive(&mut reader).await {
            daemon.state().driver.handle_message(&run, message);
        }
    };
    tokio::select! { () = write_messages => {}, () = listen => {} }
    daemon.state().dependent_runs -= dependents;
    daemon.state().driver.remove_run(&run, &connection);
    Ok(())
}

fn apply_run_settings(daemon: &Arc<Daemon>, hello: Hello, policy: Policy) -> Result<()> {
    let _span = tracing::info_span!("admit run", loopwarden.run = hello.member.run.as_str()).entered();
    let joined = hello.cluster.map(|cluster| cluster::join(daemon, cluster, false)).transpose();
    if let Some(target) = &hello.otlp {
        exports::adopt(daemon, target);
    }
    daemon.registry.register(&daemon.home, &hello.member.run, &policy, hello.notifiers);
    if let Some(url) = &hello.heartbeat {
        notifications::start_run_heartbeat(daemon, url, policy.escalate.heartbeat_every.0);
    }
    // A run also has the SLOs of `serve` that bind it, and those must go when `serve` drops them.
    let of_serve = daemon.state().driver.fleet.own_policy.as_ref().map(|own| own.slo.0.clone()).unwrap_or_default();
    let own = policy.slo.0.iter().filter(|objective| !of_serve.contains(objective));
    daemon.state().objectives.extend(own.map(|objective| (objective.name.clone(), objective.clone())));
    if daemon.is_on_demand {
        background::prune_if_due(daemon, policy.retention);
    }
    // The lock also keeps two runs from opening the port at once.
    if let Some(address) = policy.serve.listen.0
        && let _writing = crate::lock(&daemon.file_writes)
        && daemon.state().address.is_none()
    {
        let has_its_token = hello.token.is_some() == policy.serve.token.0.is_some();
        anyhow::ensure!(has_its_token, "serve.token could not be read, so the daemon opened no port");
        api::open(daemon, address.0, Access::new(&daemon.home, address.0, hello.token, &policy.serve)?)?;
    }
    joined.map(drop)
}
