//! The checks of each GPU: that its memory can be copied, and which cards reach it.

use udapl::bulk::{self, Agent, Options};
use udapl::gpu::Error;
use udapl::gpu::cuda::{self, Description};

use super::finding::Finding;

const TRIAL_LEN: usize = 2 << 20;

pub fn check() -> Vec<Finding> {
    match cuda::list() {
        Ok(gpus) => gpus.iter().flat_map(check_one).collect(),
        Err(error @ Error::Unsupported(_)) => {
            log::info!("no GPU: {error}");
            Vec::new()
        }
        Err(error) => vec![Finding::note("CUDA", error, "none is needed unless programs use GPUs; try `nvidia-smi`")],
    }
}

fn check_one(gpu: &Description) -> Vec<Finding> {
    let name = format!("cuda:{}", gpu.ordinal);
    let about = format!("{} at {}", gpu.model, gpu.pci_address);
    let cards = match try_out(gpu.ordinal) {
        Ok(cards) => cards,
        Err(error) => {
            let fix = "a job may have the GPU to itself, or all its memory; otherwise see `nvidia-smi`";
            return vec![Finding::note(&name, format!("{about} cannot be tried: {error}"), fix)];
        }
    };
    let nearest = match Vec::from_iter(cards.iter().map(|it| it.card.as_str())).join(", ") {
        none if none.is_empty() => "there is no RDMA card, so its memory is staged".into(),
        names => format!("its nearest cards: {names}"),
    };
    let of_card = |access: &bulk::CardAccess| match &access.refusal {
        None => Finding::ok(&name, format!("{} reaches it by GPUDirect RDMA", access.card)),
        Some(why) => Finding::note(
            &name,
            format!("{} cannot reach it, so its memory is staged: {why}", access.card),
            "on a GPU that has GPUDirect RDMA, use NVIDIA's open kernel module, or run `modprobe nvidia_peermem`",
        ),
    };
    [Finding::ok(&name, format!("{about}, copies verified; {nearest}"))]
        .into_iter()
        .chain(cards.iter().map(of_card))
        .collect()
}

fn try_out(ordinal: usize) -> anyhow::Result<Vec<bulk::CardAccess>> {
    let (memory, mut seen) = (Agent::new(Options::default())?.allocate_cuda(ordinal, TRIAL_LEN)?, [0; 5]);
    memory.copy_from(0, b"udapl")?;
    memory.copy_to(0, &mut seen)?;
    anyhow::ensure!(&seen == b"udapl", "a copy gave other bytes");
    Ok(memory.card_access()?)
}
