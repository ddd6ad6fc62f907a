"""The sentences of a caption that say which images some results were measured on, and how the models were trained."""

from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.wording import join_sentences, join_with_and
from tasks.core.values import Columns

_SPLIT_NAMES = {"all": "no split", "holdout": "holdout"}


def describe_images(results: list[PooledResult]) -> str:
    """Say which images some results were measured on, for a caption: "digits (test split, 360 images)"."""
    descriptions = []
    for dataset, same_dataset in grouped(results, lambda result: result.config.dataset).items():
        splits = dict.fromkeys(result.split for result in same_dataset if result.split)
        facts = [_SPLIT_NAMES.get(split, f"{split} split") for split in splits]
        steps = [manifest.metrics for result in same_dataset for manifest in result.manifests.values()]
        counts = {max(metric["n"] for metric in metrics.values()) for metrics in steps if metrics}
        if len(counts) == 1:
            facts.append(f"{min(counts):,} images")
        elif counts:
            facts.append(f"{min(counts):,} to {max(counts):,} images")
        descriptions.append(f"{dataset} ({', '.join(facts)})" if facts else dataset)
    return join_with_and(descriptions)


def _have_one_budget(recipes: list[Columns]) -> bool:
    """Return whether trainings have the same `passes`, and as many of the unmasked epochs, which it does not cover."""
    lengths = {(recipe.get("passes"), recipe.get("unmasked_epochs")) for recipe in recipes}
    return len(lengths) == 1 and "passes" in recipes[0]


def describe_training(results: list[PooledResult]) -> str:
    """Say in a sentence or two what the trainings behind some results share: their data, budget and tuning."""
    trained = [result for result in results if result.states[0].record.train]
    sentences = []
    sources = dict.fromkeys(result.trained_on for result in trained)
    if len(sources) == 1 and any(result.is_elsewhere for result in trained):
        sentences.append(f"Training is on {min(sources)}.")
    recipes = {
        dataset: [result.states[0].record.train for result in on_it]
        for dataset, on_it in grouped(trained, lambda result: result.trained_on).items()
    }
    if recipes and all(map(_have_one_budget, recipes.values())):
        amounts = {dataset: f"{on_it[0]['passes']:,}" for dataset, on_it in recipes.items()}
        text = join_with_and([f"{amount} on {dataset}" for dataset, amount in amounts.items()])
        if len(set(amounts.values())) == 1:
            text = min(amounts.values())
        sentences.append(f"Every strategy has the same budget of forward passes for search and training: {text}.")
    if trained and all(result.states[0].record.selected for result in trained):
        sentences.append("Hyperparameters were tuned on held-out training images.")
    return join_sentences(*sentences)
