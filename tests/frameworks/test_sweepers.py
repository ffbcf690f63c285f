"""Hydra, Optuna and scikit-learn."""

import logging
import pickle
import time

import joblib
import optuna
import pytest
import work
from conftest import until_warned
from optuna.trial import TrialState
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import gpulease
from gpulease import task
from gpulease.optuna import optimize


def states(study):
    return [trial.state.name for trial in study.trials]


@pytest.mark.parametrize("storage", ["memory", "sqlite", "journal"])
def test_optuna_keeps_parameters_and_prunes_with_any_storage(shared, tmp_path, storage):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.set_user_attr("gpus", work.open_gpus())
        trial.report(trial.number % 2, step=0)
        if trial.should_prune():
            raise optuna.TrialPruned
        assert isinstance(trial, optuna.Trial) and trial.params == {"x": x} and trial.study.study_name == "search"
        return x

    journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "journal")))
    storage = {"memory": None, "sqlite": f"sqlite:///{tmp_path}/db", "journal": journal}[storage]
    study = optuna.create_study(storage=storage, study_name="search", pruner=optuna.pruners.ThresholdPruner(upper=0.5))
    optimize(study, objective, 12, client=shared)
    assert states(study) == ["COMPLETE", "PRUNED"] * 6
    assert all(trial.value == trial.params["x"] for trial in study.trials[::2])
    assert all(len(trial.user_attrs["gpus"]) == 1 for trial in study.trials) and not shared.driver.double_bookings()


@pytest.mark.oldest
def test_a_trial_is_asked_for_only_when_a_gpu_is_ready(shared):
    def objective(trial):
        return len(trial.study.get_trials(states=[TrialState.RUNNING]))

    study, seen = optuna.create_study(), []
    optimize(study, task(objective, gpus=4), 6, client=shared, callbacks=[lambda _, trial: seen.append(trial.number)])
    assert max(trial.value for trial in study.trials) <= 2  # The one before may not have been told yet.
    assert sorted(seen) == list(range(6))


def test_killed_trials_are_told_as_failed_and_the_study_goes_on(shared):
    def objective(trial):
        trial.suggest_int("n", 1, 9)
        return [work.segfault, lambda: time.sleep(200), lambda: {}[0], lambda: float("nan"), float][trial.number]()

    study = optuna.create_study()
    optimize(study, objective, 5, client=shared, timeout=3, catch=KeyError)
    assert states(study) == ["FAIL"] * 4 + ["COMPLETE"] and all("n" in trial.params for trial in study.trials)


def test_an_exception_ends_the_study_and_leaves_no_trial_running(shared, gate):
    def objective(trial):
        if trial.number:
            gate.hold(trial.number)
        gate.expect_count(3)
        trial.suggest_float("x", 1, 0)

    study = optuna.create_study()
    with pytest.raises(ValueError, match="low"):
        optimize(study, objective, 100, client=shared)
    assert set(states(study)) == {"FAIL"} and len(study.trials) <= 5
    with pytest.raises(gpulease.UnsatisfiableRequestError):
        optimize(empty := optuna.create_study(), objective, 100, client=shared, gpus=5)
    assert not empty.trials


def test_a_sampler_may_stop_the_study_and_a_retry_keeps_its_trial(shared):
    def objective(trial):
        x = trial.suggest_int("x", 0, 2)
        return x if gpulease.current_lease().restarts else work.segfault()

    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [0, 1, 2]}))
    optimize(study, objective, None, client=shared, gpus=4, retries=1)
    assert set(states(study)) == {"COMPLETE"} and {trial.value for trial in study.trials} == {0, 1, 2}


def test_an_objective_may_stop_the_study_while_others_start(shared, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)

    def objective(trial):
        if trial.number == 5:
            study.stop()
            time.sleep(0.5)
        return 0

    optimize(study := optuna.create_study(), objective, 1000, client=shared)
    assert set(states(study)) == {"COMPLETE"} and len(study.trials) < 1000 and "Traceback" not in caplog.text
    assert len(pickle.loads(pickle.dumps(study)).trials) == len(study.trials)


def test_a_trial_that_is_passed_by_hand_is_not_lost_in_silence(shared):
    study, objective = optuna.create_study(), task(lambda trial: trial.suggest_float("x", 0, 1))
    with pytest.warns(gpulease.GPULeaseWarning, match="its own copy of an Optuna study") as heard:
        shared.submit(objective, study.ask(), pure=False).result()
        until_warned(heard)


def test_a_grid_search_uses_all_gpus(shared, gate):
    def score(model, x, y):
        (gpu,) = work.open_gpus()
        gate.arrive(gpu)
        gate.expect_count(4)
        return model.score(x, y)

    x, y = make_classification(2000, random_state=0)
    grid = {"C": [1e-6, 1e-3, 1, 10]}
    with joblib.parallel_config(backend="dask", client=shared, resources={"GPU": 1}):
        search = GridSearchCV(LogisticRegression(), grid, scoring=score, n_jobs=-1, error_score="raise").fit(x, y)
    assert search.best_score_ == pytest.approx(GridSearchCV(LogisticRegression(), grid).fit(x, y).best_score_)
    assert not shared.driver.double_bookings()


def test_optuna_tries_each_point_of_a_grid_once(shared):
    def objective(trial):
        x = trial.suggest_int("x", 1, 3)
        while len(trial.study.trials) < 3:
            time.sleep(0.01)
        return x

    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [1, 2, 3]}))
    optimize(study, objective, n_trials=10, client=shared, gpus=0.25)
    assert sorted(trial.value for trial in study.trials) == [1, 2, 3]
