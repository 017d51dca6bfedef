//! The run's input and output: the relays, the agent's terminal, its hooks and the control socket.

pub mod control_socket;
pub mod hang_up;
pub mod hooks;
pub mod relay;
pub mod terminal;
