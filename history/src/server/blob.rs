//! Bytes of any length. A few stay in their document, and the rest go to `nmz_chunks`.

use std::io::{Read, Write};

use anyhow::{Context, Result};
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Document, doc};

use super::link::Link;

/// What the blobs of one document may keep in it. Listing runs reads past these bytes.
const INLINE: usize = 256 << 10;
const CHUNK: u64 = 4 << 20;

/// Writes the chunks first, so a document that exists is whole. To write the same again changes nothing.
pub struct Packer<'a> {
    link: &'a Link,
    /// Names the document, whose content must follow from it.
    owner: String,
    room: usize,
}

impl<'a> Packer<'a> {
    pub fn new(link: &'a Link, owner: String) -> Self {
        Self { link, owner, room: INLINE }
    }

    pub fn pack(&mut self, name: &str, mut content: impl Read) -> Result<Document> {
        let (key, mut chunks) = (format!("{} {name}", self.owner), 0);
        loop {
            let mut data = Binary { subtype: BinarySubtype::Generic, bytes: Vec::new() };
            (&mut content).take(CHUNK).read_to_end(&mut data.bytes)?;
            if let Some(room) = self.room.checked_sub(data.bytes.len()) {
                self.room = room;
                return Ok(doc! { "name": name, "key": key, "chunks": chunks, "rest": data });
            }
            let chunk = doc! { "_id": format!("{key} {chunks}"), "owner": &self.owner, "data": data };
            self.link.insert(self.link.collection("chunks").insert_one(chunk))?;
            chunks += 1;
        }
    }
}

pub fn unpack(link: &Link, blob: &Document, mut out: impl Write) -> Result<()> {
    for number in 0..blob.get_i32("chunks")? {
        let id = format!("{} {number}", blob.get_str("key")?);
        let chunk = link.call(link.collection("chunks").find_one(doc! { "_id": &id }))?;
        out.write_all(
            chunk.with_context(|| format!("the chunk `{id}` is gone"))?.get_binary_generic("data")?,
        )?;
    }
    Ok(out.write_all(blob.get_binary_generic("rest")?)?)
}

pub fn bytes_of(link: &Link, blob: &Document) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    unpack(link, blob, &mut bytes).map(|()| bytes)
}
