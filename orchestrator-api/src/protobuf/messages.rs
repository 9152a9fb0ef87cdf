//! The fields of Namazu's proto2 messages that mean something here. The decoder skips the others.

use prost::Message;

pub const EVENT: i32 = 1;
pub const INITIATION: i32 = 2;

pub const CALL: i32 = 1;
pub const RETURN: i32 = 2;
pub const EXIT: i32 = 3;

pub const ACK: i32 = 1;
pub const ERROR: i32 = 2;

#[derive(Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub entity: String,
    #[prost(int32, tag = "2")]
    pub kind: i32,
    #[prost(int32, tag = "5")]
    pub id: i32,
    #[prost(message, tag = "7")]
    pub event: Option<Event>,
    #[prost(message, tag = "10")]
    pub java: Option<Java>,
}

#[derive(Message)]
pub struct Event {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(message, tag = "2")]
    pub called: Option<Function>,
    #[prost(message, tag = "3")]
    pub returned: Option<Function>,
}

#[derive(Message)]
pub struct Function {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
pub struct Java {
    #[prost(string, tag = "1")]
    pub thread: String,
    #[prost(message, repeated, tag = "5")]
    pub params: Vec<Param>,
}

#[derive(Message)]
pub struct Param {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Message)]
pub struct Response {
    #[prost(int32, required, tag = "1")]
    pub result: i32,
    #[prost(int32, optional, tag = "2")]
    pub id: Option<i32>,
}
