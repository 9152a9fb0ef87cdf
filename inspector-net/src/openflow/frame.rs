//! An Ethernet frame that a bridge has handed over.

use std::ops::Range;

use etherparse::{EtherType, LaxNetSlice, LaxSlicedPacket};

use crate::outlet::Heading;

const ADDRESS: usize = 6;
const TAG: usize = 4;

#[derive(Debug, PartialEq)]
pub struct Frame {
    /// Where it came in.
    pub port: u32,
    /// What else the bridge knew of it, as OpenFlow fields.
    pub context: Vec<Box<[u8]>>,
    pub bytes: Box<[u8]>,
}

impl Frame {
    /// Where its IP packet lies: after any VLAN tags, and before any padding.
    pub fn packet(&self) -> Option<Range<usize>> {
        let mut start = 2 * ADDRESS;
        loop {
            match EtherType(u16::from_be_bytes(*self.bytes.get(start..)?.first_chunk()?)) {
                EtherType::VLAN_TAGGED_FRAME | EtherType::PROVIDER_BRIDGING => start += TAG,
                EtherType::IPV4 | EtherType::IPV6 => break start += size_of::<EtherType>(),
                _ => return None,
            }
        }
        let payload = match LaxSlicedPacket::from_ip(&self.bytes[start..]).ok()?.net? {
            LaxNetSlice::Ipv4(ip) => ip.payload().payload,
            LaxNetSlice::Ipv6(ip) => ip.payload().payload,
            LaxNetSlice::Arp(_) => return None,
        };
        Some(start..self.bytes.subslice_range(payload)?.end)
    }

    /// A frame with the same tags around another IP packet. `None` for an answer in a group's name.
    pub fn around(&self, packet: &[u8], heading: Heading) -> Option<Vec<u8>> {
        let mut bytes = [&self.bytes[..self.packet()?.start], packet].concat();
        if let Heading::Back = heading {
            let is_to_group = bytes[0] & 1 != 0;
            (!is_to_group).then(|| bytes[..2 * ADDRESS].rotate_left(ADDRESS))?;
        }
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilder, VlanId};

    use super::*;

    #[test]
    fn tags_and_padding_are_no_part_of_the_packet_and_an_answer_keeps_the_tags() {
        let frame = |from, to, padding| {
            let tagged =
                PacketBuilder::ethernet2([from; 6], [to; 6]).single_vlan(VlanId::try_new(7).unwrap());
            let mut bytes = Vec::new();
            tagged.ipv4([1; 4], [2; 4], 9).udp(5, 6).write(&mut bytes, b"x").unwrap();
            bytes.resize(bytes.len() + padding, 0);
            Frame { port: 1, context: Vec::new(), bytes: bytes.into() }
        };
        let padded = frame(2, 4, 13);
        assert_eq!(padded.packet(), Some(18..47));
        assert_eq!(padded.around(&padded.bytes[18..47], Heading::Back), Some(frame(4, 2, 0).bytes.into()));
        assert_eq!(frame(2, 255, 0).around(&[], Heading::Back), None);
        for cut in 0..38 {
            assert_eq!(Frame { bytes: padded.bytes[..cut].into(), ..frame(2, 4, 0) }.packet(), None);
        }
    }
}
