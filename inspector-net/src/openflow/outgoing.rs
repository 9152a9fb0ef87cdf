//! Writes the messages for a switch.

use super::frame::Frame;
use super::protocol::{BASIC_FIELDS, FIELD_LIST, FLOW_LIST, HEADER, NICIRA_FIELDS, VERSION, kind};

/// The cookies of nmz's flows begin with "nmz".
pub const DIVERSION: u64 = 0x6e6d_7a00_0000_0001;
pub const FALLBACK: u64 = 0x6e6d_7a00_0000_0002;
/// Seconds until a flow that is not renewed is removed, in case nmz cannot do that itself.
const LIFETIME: u16 = 3;

/// The bits of Open vSwitch's register 15 that nmz uses. The first marks a frame that it has seen.
const REGISTER: u8 = 15;
const INSPECTED: u32 = 1 << 31;
const NEVER_SET: u32 = 1 << 30;

const NICIRA: [u8; 4] = 0x2320_u32.to_be_bytes();
/// No buffer, any port or any group.
const NONE: [u8; 4] = [0xff; 4];
const WHOLE_FRAME: [u8; 2] = [0xff; 2];
const IN_PORT: u32 = 0xffff_fff8;
const TABLE: u32 = 0xffff_fff9;
const NORMAL: u32 = 0xffff_fffa;

/// For the kinds that have no body.
pub fn bare(kind: u8, xid: u32) -> Vec<u8> {
    message(kind, xid, &[])
}

/// Offers this version and no other.
pub fn hello() -> Vec<u8> {
    message(kind::HELLO, 0, &[&item(1, &[&(1_u32 << VERSION).to_be_bytes()])])
}

/// The error HELLO_FAILED, INCOMPATIBLE.
pub fn incompatible() -> Vec<u8> {
    message(kind::ERROR, 0, &[&[0; 4], b"nmz-net speaks only OpenFlow 1.3"])
}

pub fn echo_reply(xid: u32, data: &[u8]) -> Vec<u8> {
    message(kind::ECHO_REPLY, xid, &[data])
}

/// Asks for the frames that are sent to `controller`, and no others. `flags` are the bridge's own.
pub fn subscribe(controller: u16, flags: u16) -> Vec<u8> {
    let set_controller_id = 20_u32.to_be_bytes();
    [
        message(kind::EXPERIMENTER, 0, &[&NICIRA, &set_controller_id, &[0; 6], &controller.to_be_bytes()]),
        message(kind::SET_CONFIG, 0, &[&flags.to_be_bytes(), &WHOLE_FRAME]),
    ]
    .concat()
}

/// Adds or renews the flows that send IP frames to `controller` and to no other.
pub fn divert(controller: u16) -> Vec<u8> {
    let (subtype, because_of_an_action) = (20_u16.to_be_bytes(), [1]);
    let action =
        item(0xffff, &[&NICIRA, &subtype, &WHOLE_FRAME, &controller.to_be_bytes(), &because_of_an_action]);
    let flow = |ether_type: i32| {
        let is_ip = field(BASIC_FIELDS, 5, &(ether_type as u16).to_be_bytes(), &[]);
        add_flow(DIVERSION, u16::MAX, &[is_ip, is_clear(INSPECTED)].concat(), &action)
    };
    [libc::ETH_P_IP, libc::ETH_P_IPV6].map(flow).concat()
}

/// Adds or renews the flow that switches whatever no other flow matches.
pub fn fall_back() -> Vec<u8> {
    // With an empty match it would replace a flow that the user has just added.
    add_flow(FALLBACK, 0, &is_clear(NEVER_SET), &output(NORMAL))
}

pub fn remove_flows(cookie: u64) -> Vec<u8> {
    let (in_table_0, delete) = (0, 3);
    let parts: [&[u8]; _] = [
        &cookie.to_be_bytes(),
        &[0xff; 8],
        &[in_table_0, delete],
        &[0; 6],
        &NONE,
        &NONE,
        &NONE,
        &[0; 4],
        &matching(&[]),
    ];
    message(kind::FLOW_MOD, 0, &parts)
}

/// Asks for the first table's flows, or those of them that have a cookie.
pub fn list_flows(xid: u32, cookie: Option<u64>) -> Vec<u8> {
    let filter = cookie.map_or([0; 2], |cookie| [cookie, u64::MAX]).map(u64::to_be_bytes);
    let parts: [&[u8]; _] =
        [&FLOW_LIST.to_be_bytes(), &[0; 10], &NONE, &NONE, &[0; 4], filter.as_flattened(), &matching(&[])];
    message(kind::MULTIPART_REQUEST, xid, &parts)
}

/// Hands `bytes` to the user's flows, as if they had arrived as `frame` did. `None` if they do not fit.
pub fn resume(frame: &Frame, bytes: &[u8]) -> Option<Vec<u8>> {
    let mark = field(NICIRA_FIELDS, REGISTER, &INSPECTED.to_be_bytes(), &[]);
    let fields = frame.context.iter().map(|field| &field[..]).chain([&mark[..]]);
    let mut actions = Vec::from_iter(fields.map(set_field));
    actions.push(output(TABLE));
    packet_out(frame.port, &actions.concat(), bytes)
}

/// Sends `bytes` out of the port at which `frame` came in.
pub fn answer(frame: &Frame, bytes: &[u8]) -> Option<Vec<u8>> {
    packet_out(frame.port, &output(IN_PORT), bytes)
}

fn packet_out(port: u32, actions: &[u8], bytes: &[u8]) -> Option<Vec<u8>> {
    let parts: [&[u8]; _] =
        [&NONE, &port.to_be_bytes(), &(actions.len() as u16).to_be_bytes(), &[0; 6], actions, bytes];
    Some(message(kind::PACKET_OUT, 0, &parts)).filter(|message| message.len() <= u16::MAX.into())
}

fn add_flow(cookie: u64, priority: u16, fields: &[u8], action: &[u8]) -> Vec<u8> {
    let apply_actions = item(4, &[&[0; 4], action]);
    // The zeros are the cookie's mask, table 0, the command to add, and no idle timeout.
    let head: [&[u8]; _] =
        [&cookie.to_be_bytes(), &[0; 12], &LIFETIME.to_be_bytes(), &priority.to_be_bytes()];
    message(
        kind::FLOW_MOD,
        0,
        &[&head.concat(), &NONE, &NONE, &NONE, &[0; 4], &matching(fields), &apply_actions],
    )
}

fn is_clear(bit: u32) -> Vec<u8> {
    field(NICIRA_FIELDS, REGISTER, &[0; 4], &bit.to_be_bytes())
}

fn field(class: u16, number: u8, value: &[u8], mask: &[u8]) -> Vec<u8> {
    let head = [number << 1 | u8::from(!mask.is_empty()), (value.len() + mask.len()) as u8];
    [&class.to_be_bytes(), &head, value, mask].concat()
}

fn output(port: u32) -> Vec<u8> {
    item(0, &[&port.to_be_bytes(), &WHOLE_FRAME])
}

fn set_field(field: &[u8]) -> Vec<u8> {
    item(25, &[field])
}

/// Unlike an [`item`]'s, its length leaves the padding out.
fn matching(fields: &[u8]) -> Vec<u8> {
    let mut bytes = item(FIELD_LIST, &[fields]);
    bytes[2..4].copy_from_slice(&(4 + fields.len() as u16).to_be_bytes());
    bytes
}

/// An action, an instruction or an element of a hello: type, length and content, padded to 8 bytes.
fn item(kind: u16, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length = (4 + content.len()).next_multiple_of(8);
    let mut bytes = [&kind.to_be_bytes(), &(length as u16).to_be_bytes(), &content[..]].concat();
    bytes.resize(length, 0);
    bytes
}

fn message(kind: u8, xid: u32, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&[VERSION, kind], &((HEADER + body.len()) as u16).to_be_bytes(), &xid.to_be_bytes()[..], &body].concat()
}
