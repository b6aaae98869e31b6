"""Updates a job's directory after its sweep gains swept keys or values."""

from adaptnet.storage.files import RUN_FILE, read_json
from adaptnet.storage.job import Job, delete_event_files, find_event_files
from adaptnet.storage.tensorboard_events import get_log_directory
from adaptnet.storage.tensorboard_rewriting import write_relabeled_log


def relabel_job(job: Job) -> None:
    """Rename the job's TensorBoard run and replace its hparams. Checkpoints are unchanged.

    `run.json` is written last, so another call completes an interrupted one.
    """
    if not (job.run_directory / RUN_FILE).exists():
        return
    record = read_json(job.run_directory / RUN_FILE)
    if record["varied"] == job.swept_values:
        return
    if event_files := find_event_files(job.run_directory):
        log_directory = get_log_directory(job.run_directory, job.label)
        path = write_relabeled_log(log_directory, event_files, job.swept_values)
        delete_event_files(job.run_directory, keep=path)
    job.save_config(record["environment"])
