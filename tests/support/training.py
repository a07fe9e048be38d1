"""A short, real `transformers.Trainer` run. Run as a script, it trains with and without the callback."""

import json
import sys
from pathlib import Path

import torch
import transformers as hf

import harness
from tests.support import models


def run_trainer(output_directory, dataset=None, callbacks=(), out=None, **arguments):
    hf.set_seed(0)
    config = hf.ViTConfig(**models.VIT, image_size=32, num_labels=3, hidden_dropout_prob=0.1)
    rows = [{"pixel_values": torch.randn(3, 32, 32), "labels": index % 3} for index in range(12)]
    schedule_arguments = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "logging_steps": 1,
        "max_steps": 6,
    }
    runtime_arguments = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "per_device_train_batch_size": 2}
    trainer = hf.Trainer(
        hf.ViTForImageClassification(config),
        hf.TrainingArguments(
            str(output_directory), learning_rate=1e-2, **schedule_arguments | runtime_arguments | arguments
        ),
        train_dataset=rows,
        eval_dataset=rows[:2],
        processing_class=hf.ViTImageProcessor(image_mean=models.MEAN, image_std=models.STD),
        data_collator=hf.default_data_collator,
        callbacks=list(callbacks),
    )
    if dataset:
        trainer.add_callback(harness.GroupingCallback(trainer, dataset=dataset, out=out))
    trainer.train()
    return trainer


def get_logged_values(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


def has_equal_weights(trainer, other_trainer):
    return all(map(torch.equal, trainer.model.state_dict().values(), other_trainer.model.state_dict().values()))


if __name__ == "__main__":
    control_trainer = run_trainer("plain", ddp_backend="gloo")
    callback_trainer = run_trainer("scored", sys.argv[1], ddp_backend="gloo")
    result = [
        has_equal_weights(control_trainer, callback_trainer),
        callback_trainer.args.world_size,
        get_logged_values(callback_trainer, "eval_object_centricity"),
    ]
    Path(f"rank-{callback_trainer.args.process_index}.json").write_text(json.dumps(result))
