//! The run's input and output: the relays, the agent's terminal and the control socket.

pub mod control_socket;
pub mod relay;
pub mod terminal;
