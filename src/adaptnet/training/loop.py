"""The training loop."""

from collections.abc import Generator, Sequence
from contextlib import closing

from adaptnet.backends.placement import get_backend
from adaptnet.backends.protocol import ExecutionContext, Session
from adaptnet.training.callbacks import CallbackRunner
from adaptnet.training.member import Member
from adaptnet.training.verifier import EquivalenceVerifier


def train_members(
    members: Sequence[Member], context: ExecutionContext
) -> Generator[list[Member], None, None]:
    """Train `members`, and yield those that have just completed one or more epochs.

    A member is last yielded with its final `status` and `metrics`. In between, the caller may save
    the yielded members, mark them as failed, or stop iterating. Within an epoch the loop yields
    empty lists, so that the caller can serve other packs.

    Args:
        members: Jobs with one `pack_key` and one backend. They may be resumed, at any step.
        context: The device, the ranks and the threads to train on.
    """
    specs, process_group = [member.spec for member in members], context.process_group
    runners = enumerate(map(CallbackRunner, members))
    callbacks = {index: runner for index, runner in runners if runner}
    for member in members:
        member.update_stopping_status()  # A resumed member may have nothing left to do.
        member.step_plateau()
    verifier = EquivalenceVerifier(members) if specs[0].needs_verification else None
    states = [member.state for member in members]
    backend = get_backend(specs[0], context.device.type)

    with closing(backend.create_session(specs, states, context)) as session:
        for member in members:
            member.target = session.target
        indices = [index for index, member in enumerate(members) if member.status != "running"]
        while True:
            _finalize_stopped_members(session, members, indices)
            updated_members = [members[index] for index in indices]
            if verifier:
                verifier.check_members(updated_members)
            yield updated_members
            session.release_members(_get_stopped_indices(session, members, indices))
            if not session.active_indices:
                return

            # Ranks synchronize after each epoch, so none may run ahead.
            max_evaluation_count = 0
            if process_group.world_size == 1:
                next_members = (members[index] for index in session.list_next_indices())
                counts = (x.count_evaluations_until_sync(session.can_rewind) for x in next_members)
                max_evaluation_count = min(counts, default=1)
            results = session.run_steps(max_evaluation_count)
            indices = [result.member_index for result in results]

            best_row_indices = {}
            for index, epoch, rows in results:
                if not rows:
                    members[index].advance_to_epoch(epoch)
                elif (row_index := members[index].record_evaluations(rows)) is not None:
                    best_row_indices[index] = row_index
            session.store_best_weights(best_row_indices)

            for index, _, rows in results if callbacks else ():
                if rows and index in callbacks:
                    callbacks[index].run_callbacks(process_group)
                    session.sync_state(index)


def _get_stopped_indices(
    session: Session, members: Sequence[Member], indices: list[int]
) -> list[int]:
    """Return those of `indices` that have stopped, and that `session` has not released."""
    return [i for i in indices if members[i].status != "running" and i in session.active_indices]


def _finalize_stopped_members(
    session: Session, members: Sequence[Member], indices: list[int]
) -> None:
    stopped_indices = _get_stopped_indices(session, members, indices)
    session.release_members(stopped_indices)
    if scored_indices := [
        i for i in stopped_indices if members[i].status in ("finished", "paused")
    ]:
        scores = session.evaluate_best_weights(scored_indices)
        for index, split_scores in zip(scored_indices, scores, strict=True):
            members[index].record_final_metrics(split_scores)
