//! Saves packets as pcapng, each at the time of its verdict, with what nmz did to it as a comment.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use pcap_file::pcapng::blocks::opt_common::CommonOption;

const LARGEST: usize = 1 << 30;

pub struct Capture {
    writer: PcapNgWriter<BufWriter<File>>,
    /// The bytes written, or why no more are.
    written: Result<usize>,
}

impl Capture {
    pub fn new(file: File) -> Result<Self> {
        let mut writer = PcapNgWriter::new(BufWriter::with_capacity(1 << 20, file))?;
        let written = writer.write_pcapng_block(InterfaceDescriptionBlock::new(DataLink::RAW, 0))?;
        Ok(Self { writer, written: Ok(written) })
    }

    /// `start` is the first bytes of an IP packet of `full_length`.
    pub fn add(&mut self, start: &[u8], full_length: usize, comment: Option<String>) {
        let Ok(so_far) = self.written else { return };
        let comment = comment.map(|text| EnhancedPacketOption::Common(CommonOption::Comment(text.into())));
        let packet = EnhancedPacketBlock {
            interface_id: 0,
            timestamp: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            original_len: full_length as u32,
            data: start.into(),
            options: comment.into_iter().collect(),
        };
        self.written = self.writer.write_pcapng_block(packet).map_err(Into::into).and_then(|length| {
            ensure!(so_far + length < LARGEST, "it has reached the limit of 1 GiB");
            Ok(so_far + length)
        });
    }

    pub fn finish(self) -> Result<()> {
        let flushed = self.writer.into_inner().flush();
        self.written.and_then(|_| Ok(flushed?)).context("the capture of packets ends early")
    }
}
