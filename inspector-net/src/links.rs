//! What the owner of an inspector can do to the links that it serves.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use orchestrator_core::{Partition, Ticket};
use parking_lot::Mutex;

use crate::flows::Flows;
use crate::kernel::Kernel;
use crate::naming::Naming;
use crate::outlet::Outlet;
use crate::packet::Direction;
use crate::wire::{Parcel, Wire};

pub struct Links<O: Outlet = Kernel>(pub(crate) Arc<Mutex<Shared<O>>>);

/// What both the receiving thread and the releasing one need. It is locked before the orchestrator.
pub(crate) struct Shared<O: Outlet> {
    pub naming: Naming,
    pub flows: Flows<Parcel<O>>,
    pub wire: Wire<O>,
}

impl<O: Outlet> Clone for Links<O> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<O: Outlet> Links<O> {
    pub(crate) fn new(naming: Naming, wire: Wire<O>) -> Self {
        Self(Arc::new(Mutex::new(Shared { naming, flows: Flows::default(), wire })))
    }

    pub fn cut(&self, outage: Ticket, partition: Partition) -> Result<()> {
        let mut shared = self.0.lock();
        shared.naming.expect(&partition);
        shared.wire.cut(outage, partition);
        shared.wire.outlet.include_acks()
    }

    /// Ends one partition, or all.
    pub fn heal(&self, outage: Option<Ticket>) {
        self.0.lock().wire.heal(outage);
    }
}

impl Links<Kernel> {
    /// A host without power neither sends nor answers.
    pub fn set_power(&self, host: IpAddr, is_on: bool) -> Result<()> {
        let mut shared = self.0.lock();
        shared.wire.set_power(host, is_on);
        shared.wire.outlet.include_acks()
    }

    /// Makes a host without power forget a connection on which it has nothing to send.
    pub fn hang_up(&self, local: SocketAddr, remote: SocketAddr) {
        self.0.lock().wire.provoke(Direction { from: remote, to: local });
    }

    /// The processes on a loopback that others have sent to.
    pub fn servers(&self) -> Vec<String> {
        self.0.lock().naming.servers.iter().cloned().collect()
    }
}
