//! Bytes moved by each TCP connection, which `/proc` does not tell.

use anyhow::Result;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_SOCK_DIAG};
use std::collections::HashMap;

/// Bytes received minus bytes sent, by socket inode. Polling keeps this near zero; a transfer does not.
pub fn net_bytes() -> Result<HashMap<u64, i64>> {
    let mut net_bytes = HashMap::new();
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let protocol = IPPROTO_TCP;
        let extensions = ExtensionFlags::INFO;
        let states = StateFlags::ESTABLISHED | StateFlags::CLOSE_WAIT;
        let request = SockDiagMessage::InetRequest(InetRequest { family, protocol, extensions, states, socket_id });
        let mut message = NetlinkMessage::new(NetlinkHeader::default(), request.into());
        message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        let socket = Socket::new(NETLINK_SOCK_DIAG)?;
        socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;
        read_dump(&socket, &mut net_bytes)?;
    }
    Ok(net_bytes)
}

fn read_dump(socket: &Socket, net_bytes: &mut HashMap<u64, i64>) -> Result<()> {
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let message = NetlinkMessage::<SockDiagMessage>::deserialize(rest)?;
            rest = rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(connection)) = message.payload else {
                return Ok(());
            };
            for attribute in &connection.nlas {
                if let Nla::TcpInfo(info) = attribute {
                    net_bytes.insert(
                        connection.header.inode.into(),
                        info.bytes_received.wrapping_sub(info.bytes_acked).cast_signed(),
                    );
                }
            }
        }
    }
}
