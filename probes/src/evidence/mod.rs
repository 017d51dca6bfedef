//! What can be seen of any command: its output, its files and the resources that it uses.

pub mod files;
pub mod network;
pub mod output;
pub mod work;
