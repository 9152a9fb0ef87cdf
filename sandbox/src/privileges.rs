//! What each ability needs, checked before anything is started.

use anyhow::{Result, ensure};
use caps::{CapSet, Capability};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ability {
    Namespaces,
    Files,
    Network,
}

impl Ability {
    fn needs(self) -> (&'static [Capability], &'static str) {
        use Capability::*;
        match self {
            Self::Namespaces => (&[CAP_SYS_ADMIN], "to make private namespaces"),
            // The file system acts for callers of any user.
            Self::Files => (
                &[CAP_SYS_ADMIN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_CHOWN],
                "to mount and serve a file system",
            ),
            Self::Network => (&[CAP_NET_ADMIN], "to set up networks and queue packets"),
        }
    }
}

pub fn require(abilities: &[Ability]) -> Result<()> {
    // Not the effective set, which lacks some while files are opened as the user behind sudo.
    let held = caps::read(None, CapSet::Permitted)?;
    let (mut missing, mut reasons) = (Vec::new(), Vec::new());
    for (needed, purpose) in abilities.iter().map(|ability| ability.needs()) {
        if let Some(lacking) = needed.iter().find(|capability| !held.contains(capability)) {
            reasons.push(format!("{lacking} {purpose}"));
            missing.push(format!("--cap-add {}", lacking.to_string().trim_start_matches("CAP_")));
        }
    }
    missing.dedup();
    ensure!(
        missing.is_empty(),
        "this needs {}. Run it with sudo, or start the container with {}",
        reasons.join(", and "),
        missing.join(" ")
    );
    Ok(())
}
