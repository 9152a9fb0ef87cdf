//! The numbers of OpenFlow 1.3 that both directions need.

pub const VERSION: u8 = 4;
/// Version, kind, length and transaction id.
pub const HEADER: usize = 8;
/// The type of a match that is a list of fields.
pub const FIELD_LIST: u16 = 1;
/// The type of the multipart messages that list flows.
pub const FLOW_LIST: u16 = 1;
/// The classes of fields: the standard's, and Open vSwitch's.
pub const BASIC_FIELDS: u16 = 0x8000;
pub const NICIRA_FIELDS: u16 = 1;

pub mod kind {
    pub const HELLO: u8 = 0;
    pub const ERROR: u8 = 1;
    pub const ECHO_REQUEST: u8 = 2;
    pub const ECHO_REPLY: u8 = 3;
    pub const EXPERIMENTER: u8 = 4;
    pub const FEATURES_REQUEST: u8 = 5;
    pub const FEATURES_REPLY: u8 = 6;
    pub const GET_CONFIG_REQUEST: u8 = 7;
    pub const GET_CONFIG_REPLY: u8 = 8;
    pub const SET_CONFIG: u8 = 9;
    pub const PACKET_IN: u8 = 10;
    pub const PACKET_OUT: u8 = 13;
    pub const FLOW_MOD: u8 = 14;
    pub const MULTIPART_REQUEST: u8 = 18;
    pub const MULTIPART_REPLY: u8 = 19;
    pub const BARRIER_REQUEST: u8 = 20;
    pub const BARRIER_REPLY: u8 = 21;
}
