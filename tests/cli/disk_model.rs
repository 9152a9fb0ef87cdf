//! Random operations and power cuts on a real mount, judged by a model that shares no code with the
//! inspector: it keeps a full copy of every state, and follows the rules in docs/power-loss.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, FallocateFlags, RenameFlags, fallocate, renameat2};
use orchestrator_core::Dice;
use serde_json::Value;

use crate::files::mount;
use crate::support::Lab;

const SECTOR: usize = 512;
const PATHS: [&str; 9] = ["a", "b", "c", "d", "e", "d/a", "d/b", "e/a", "d/e"];
const SHAPES: [&str; 9] =
    ["none", "all", "prefix", "reorder", "reorder", "reorder", "torn", "length", "data"];

#[derive(Clone, Debug, PartialEq)]
enum Body<Child> {
    File(Vec<u8>),
    Folder(BTreeMap<String, Child>),
}

/// What is found on the disk.
#[derive(Debug, PartialEq)]
struct Seen(u32, Body<Seen>);

/// A mode and a body for each inode. The root is the first.
type State = Vec<(u32, Body<usize>)>;

#[derive(Default)]
struct Model {
    /// The state after each change. The first is durable.
    states: Vec<State>,
    /// For each inode, the state at its last sync, and the last that changed it.
    synced: BTreeMap<usize, usize>,
    changed: BTreeMap<usize, usize>,
    /// Linux: the journal is durable up to this state.
    committed: usize,
    /// The state, the inode and the bytes of each truncate and hole.
    cleared: Vec<(usize, usize, [usize; 2])>,
    diary: Vec<String>,
}

fn look(path: &Path) -> Seen {
    let meta = fs::metadata(path).unwrap();
    let entry = |entry: std::io::Result<fs::DirEntry>| {
        let entry = entry.unwrap();
        (entry.file_name().into_string().unwrap(), look(&entry.path()))
    };
    let body = match meta.is_dir() {
        true => Body::Folder(fs::read_dir(path).unwrap().map(entry).collect()),
        false => Body::File(fs::read(path).unwrap()),
    };
    Seen(meta.mode() & 0o777, body)
}

fn names(state: &mut State, folder: usize) -> &mut BTreeMap<String, usize> {
    let Body::Folder(names) = &mut state[folder].1 else { panic!("no folder") };
    names
}

fn data(state: &State, file: usize) -> &[u8] {
    match state.get(file) {
        Some((_, Body::File(data))) => data,
        _ => &[],
    }
}

fn child(state: &State, folder: usize, name: &str) -> Option<usize> {
    let (_, Body::Folder(names)) = state.get(folder)? else { return None };
    names.get(name).copied()
}

fn find(state: &State, path: &str) -> Option<usize> {
    path.split('/').filter(|name| !name.is_empty()).try_fold(0, |folder, name| child(state, folder, name))
}

fn as_seen(state: &State, inode: usize) -> Seen {
    let body = match &state[inode].1 {
        Body::File(data) => Body::File(data.clone()),
        Body::Folder(names) => {
            Body::Folder(names.iter().map(|(name, id)| (name.clone(), as_seen(state, *id))).collect())
        }
    };
    Seen(state[inode].0, body)
}

impl Model {
    fn of(root: &Path) -> Self {
        fn add(path: &Path, state: &mut State, known: &mut BTreeMap<u64, usize>) -> usize {
            let id = *known.entry(fs::metadata(path).unwrap().ino()).or_insert(state.len());
            if id == state.len() {
                match look(path) {
                    Seen(mode, Body::File(data)) => state.push((mode, Body::File(data))),
                    Seen(mode, Body::Folder(entries)) => {
                        state.push((mode, Body::Folder(BTreeMap::new())));
                        for name in entries.into_keys() {
                            let child = add(&path.join(&name), state, known);
                            names(state, id).insert(name, child);
                        }
                    }
                }
            }
            id
        }
        let mut state = Vec::new();
        add(root, &mut state, &mut BTreeMap::new());
        Self { states: vec![state], ..Self::default() }
    }

    fn now(&self) -> usize {
        self.states.len() - 1
    }

    /// Tries one operation on the mount, and follows it if it succeeds.
    fn step(&mut self, root: &Path, dice: &mut Dice) -> Option<()> {
        let [one, other] = [(); 2].map(|()| PATHS[dice.below(PATHS.len() as u64) as usize]);
        let (mut state, next) = (self.states[self.now()].clone(), self.states.len());
        let slot = |path: &'static str| {
            let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
            find(&state, folder).map(|folder| (folder, name.to_owned()))
        };
        let ((folder, name), target) = (slot(one)?, slot(other));
        let (inode, other_inode) = (find(&state, one), find(&state, other));
        let (path, other_path) = (root.join(one), root.join(other));
        let open = || File::options().write(true).open(&path).ok();
        let (choice, length) = (dice.below(24), 1 + dice.below([300, 10_000][next % 2]) as usize);
        let size = inode.map_or(0, |inode| data(&state, inode).len());
        let offset = if dice.chance(0.4) { size } else { dice.below(size as u64 + 600) as usize };

        let mut edit = |edit: &dyn Fn(&mut Vec<u8>)| {
            let Body::File(data) = &mut state[inode?].1 else { return None };
            edit(data);
            Some(vec![inode?])
        };
        let involved = match choice {
            0..=3 => {
                let is_folder = one.ends_with(['d', 'e']);
                if is_folder {
                    fs::create_dir(&path).ok()?
                } else {
                    drop(File::create_new(&path).ok()?)
                }
                let body = if is_folder { Body::Folder(BTreeMap::new()) } else { Body::File(Vec::new()) };
                state.push((look(&path).0, body));
                let new = state.len() - 1;
                names(&mut state, folder).insert(name, new);
                vec![folder, new]
            }
            4..=11 => {
                let bytes: Vec<u8> = (0..length).map(|index| (next * 31 + index % 7) as u8 | 1).collect();
                open()?.write_all_at(&bytes, offset as u64).unwrap();
                edit(&|data| {
                    data.resize(data.len().max(offset + length), 0);
                    data[offset..offset + length].copy_from_slice(&bytes);
                })?
            }
            12 if offset != size => {
                open()?.set_len(offset as u64).unwrap();
                self.cleared.push((next, inode?, [offset, offset]));
                edit(&|data| data.resize(offset, 0))?
            }
            13 if offset < size => {
                let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                fallocate(open()?, punch, offset as i64, length as i64).unwrap();
                self.cleared.push((next, inode?, [offset, offset + length]));
                edit(&|data| data[offset..size.min(offset + length)].fill(0))?
            }
            14 | 15 => {
                fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)).ok()?;
                names(&mut state, folder).remove(&name);
                vec![folder, inode?]
            }
            16..=18 if inode != other_inode => {
                let exchange = choice == 18;
                let flags = if exchange { RenameFlags::RENAME_EXCHANGE } else { RenameFlags::empty() };
                renameat2(AT_FDCWD, &path, AT_FDCWD, &other_path, flags).ok()?;
                let (new_folder, new_name) = target?;
                names(&mut state, folder).remove(&name);
                names(&mut state, folder).extend(other_inode.filter(|_| exchange).map(|other| (name, other)));
                names(&mut state, new_folder).insert(new_name, inode?);
                [folder, new_folder, inode?].into_iter().chain(other_inode).collect()
            }
            19 => {
                fs::hard_link(&path, other_path).ok()?;
                let (new_folder, new_name) = target?;
                names(&mut state, new_folder).insert(new_name, inode?);
                vec![new_folder, inode?]
            }
            20 => {
                state[inode?].0 = 0o700 | dice.below(0o100) as u32;
                fs::set_permissions(&path, PermissionsExt::from_mode(state[inode?].0)).unwrap();
                vec![inode?]
            }
            21..=23 => {
                let (synced, path) = if choice == 23 { (folder, path.parent()?) } else { (inode?, &*path) };
                File::open(path).ok()?.sync_all().unwrap();
                self.synced.insert(synced, self.now());
                self.committed = self.committed.max(self.changed.get(&synced).copied().unwrap_or(0));
                self.diary.push(format!("sync {}", path.display()));
                return Some(());
            }
            _ => return None,
        };
        self.diary.push(format!("{next}: op {choice} on {one}, {other}, {offset}+{length}"));
        self.changed.extend(involved.into_iter().map(|inode| (inode, next)));
        self.states.push(state);
        Some(())
    }

    fn since_sync(&self, inode: usize) -> impl Iterator<Item = &State> + Clone {
        self.states[self.synced.get(&inode).copied().unwrap_or(0)..].iter()
    }

    /// Each sector is as it was at some time since the last sync.
    fn allows_sectors(&self, file: usize, seen: &[u8], garbage: bool) -> bool {
        let versions = self.since_sync(file).map(|state| data(state, file));
        let synced_size = versions.clone().next().unwrap().len();
        let mut edges: BTreeSet<usize> = (0..seen.len()).step_by(SECTOR).chain([seen.len()]).collect();
        // A truncate or a hole may reach the disk without the rest of its sector.
        let clearings = self.cleared.iter().filter(|(_, inode, _)| *inode == file);
        edges.extend(clearings.flat_map(|(.., bytes)| *bytes).filter(|edge| *edge < seen.len()));
        edges.iter().zip(edges.iter().skip(1)).all(|(start, end)| {
            versions.clone().any(|version| {
                (*start..*end).all(|at| {
                    let old = version.get(at).copied().unwrap_or(0);
                    seen[at] == old || (garbage && old == 0 && at >= synced_size)
                })
            })
        })
    }

    /// The size is that of one of these states, or ends at a `unit` inside an append.
    fn allows_size(&self, file: usize, size: usize, states: &[State], unit: usize) -> bool {
        let sizes: Vec<usize> = states.iter().map(|state| data(state, file).len()).collect();
        sizes.contains(&size)
            || (size.is_multiple_of(unit) && sizes.windows(2).any(|pair| (pair[0]..pair[1]).contains(&size)))
    }

    /// Linux: names, modes and truncates are all those of the state `journal`.
    fn allows_at(&self, journal: usize, inode: usize, Seen(mode, body): &Seen) -> bool {
        let (expected_mode, expected) = &self.states[journal][inode];
        mode == expected_mode
            && match (body, expected) {
                (Body::Folder(seen), Body::Folder(names)) => {
                    seen.keys().eq(names.keys())
                        && seen.iter().all(|(name, seen)| self.allows_at(journal, names[name], seen))
                }
                (Body::File(seen), Body::File(_)) => {
                    let kept = self.cleared.iter().filter(|(at, file, _)| *file == inode && *at <= journal);
                    let oldest =
                        kept.map(|(at, ..)| *at).chain(self.synced.get(&inode).copied()).max().unwrap_or(0);
                    self.allows_size(inode, seen.len(), &self.states[oldest..=journal.max(oldest)], 4096)
                        && self.allows_sectors(inode, seen, false)
                }
                _ => false,
            }
    }

    /// POSIX: each name is as it was at some time since its own folder's last sync.
    fn allows_in_any_order(&self, inode: usize, Seen(mode, body): &Seen) -> bool {
        let versions = self.since_sync(inode);
        versions.clone().any(|state| state.get(inode).is_some_and(|(known, _)| known == mode))
            && match (body, &self.states[self.now()][inode].1) {
                (Body::Folder(seen), Body::Folder(_)) => ["a", "b", "c", "d", "e"].iter().all(|name| {
                    let held: BTreeSet<_> = versions.clone().map(|state| child(state, inode, name)).collect();
                    match seen.get(*name) {
                        Some(seen) => {
                            held.into_iter().flatten().any(|held| self.allows_in_any_order(held, seen))
                        }
                        None => held.contains(&None),
                    }
                }),
                (Body::File(seen), Body::File(_)) => {
                    let oldest = self.synced.get(&inode).copied().unwrap_or(0);
                    self.allows_size(inode, seen.len(), &self.states[oldest..], SECTOR)
                        && self.allows_sectors(inode, seen, true)
                }
                _ => false,
            }
    }

    fn holds_only_synced_data(&self, root: &Path) -> bool {
        let files = PATHS.iter().filter_map(|path| {
            Some((find(&self.states[self.committed], path)?, fs::read(root.join(path)).ok()?))
        });
        files.into_iter().all(|(file, seen)| {
            let synced = data(self.since_sync(file).next().unwrap(), file);
            seen.iter().enumerate().all(|(at, byte)| *byte == 0 || synced.get(at) == Some(byte))
        })
    }

    /// Where only contents were lost, each byte that changed must be in the account.
    fn explains(&self, root: &Path, lost: &[Value]) -> bool {
        let state = &self.states[self.now()];
        let listed = |file: usize, at: usize| {
            let covers = |loss: &&Value| {
                (loss["bytes"][0].as_u64()..loss["bytes"][1].as_u64()).contains(&Some(at as u64))
            };
            lost.iter().filter(covers).any(|loss| find(state, loss["path"].as_str().unwrap()) == Some(file))
        };
        lost.iter().any(|loss| loss["bytes"].is_null())
            || PATHS
                .iter()
                .filter_map(|path| Some((find(state, path)?, fs::read(root.join(path)).ok()?)))
                .all(|(file, seen)| {
                    let differs = |at: &usize| {
                        data(state, file)
                            .get(*at)
                            .is_some_and(|byte| *byte != 0 && seen.get(*at) != Some(byte))
                    };
                    (0..data(state, file).len()).filter(differs).all(|at| listed(file, at))
                })
    }
}

/// Returns how many cuts lost something.
fn cut_again_and_again(model_name: &str, seeds: std::ops::Range<u64>) -> usize {
    let lab = Lab::new();
    let _mount = mount(&lab, &format!("--policy dumb --disk-model {model_name}"));
    let mut losing = 0;
    for seed in seeds {
        lab.sh(&format!("mkdir mount/{seed} && nmz ctl sync mount")).succeeds();
        let [root, backing]: [PathBuf; 2] =
            ["mount", "backing"].map(|side| lab.path(&format!("{side}/{seed}")));
        let dice = &mut Dice::new(seed);
        for round in 0..12 {
            let mut model = Model::of(&root);
            for _ in 0..dice.below(90) {
                model.step(&root, dice);
            }
            let (shape, variant) = (SHAPES[dice.below(9) as usize], 1 + dice.below(9) as usize);
            let cut = lab.sh(&format!("nmz ctl power-loss --json --keep {shape}:{variant} mount")).succeeds();
            let lost: Vec<Value> =
                serde_json::from_str(&cut.out.replace(&format!(":\"{seed}/"), ":\"")).unwrap();
            let context =
                format!("seed {seed}, round {round}, {shape}:{variant}\n{:#?}\n{}", model.diary, cut.out);

            let (seen, now) = (look(&root), model.now());
            assert!(seen == look(&backing), "the kernel's caches are stale: {context}");
            let allowed = match (model_name, shape) {
                (_, "all") => seen == as_seen(&model.states[now], 0),
                ("linux", "none") => model.allows_at(model.committed, 0, &seen),
                ("linux", "prefix") => {
                    model.allows_at(model.committed.max(now.saturating_sub(variant)), 0, &seen)
                }
                ("linux", _) => (model.committed..=now).any(|journal| model.allows_at(journal, 0, &seen)),
                _ => model.allows_in_any_order(0, &seen),
            };
            assert!(allowed, "the model forbids this outcome: {context}");
            if model.synced.is_empty() && ["none", "prefix"].contains(&shape) {
                let back = if shape == "none" { 0 } else { now.saturating_sub(variant) };
                assert!(seen == as_seen(&model.states[back], 0), "not the state {back}: {context}");
            }
            if (model_name, shape) == ("linux", "none") {
                assert!(model.holds_only_synced_data(&root), "unsynced data survived: {context}");
            }
            assert!(!lost.is_empty() || seen == as_seen(&model.states[now], 0), "a silent loss: {context}");
            assert!(model.explains(&root, &lost), "a byte is missing from the account: {context}");
            losing += usize::from(!lost.is_empty());
        }
    }
    losing
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("NMZ_TEST_SEEDS").map_or(25, |seeds| seeds.parse().unwrap())
}

#[test]
fn every_cut_leaves_what_the_linux_model_allows() {
    assert!(cut_again_and_again("linux", seeds()) > 150);
}

#[test]
fn every_cut_leaves_what_the_posix_model_allows() {
    assert!(cut_again_and_again("posix", seeds()) > 150);
}
