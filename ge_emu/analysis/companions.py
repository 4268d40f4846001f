"""Runs the models that `generate` needs besides the one that is studied."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from ge_emu.analysis.encoder_decoder import EncoderDecoder, Request
from ge_emu.analysis.reference import Reference
from ge_emu.analysis.tasks.base import Run, Trial
from ge_emu.analysis.tasks.scores import Scores
from ge_emu.analysis.variant import Variant
from ge_emu.base.errors import GeError
from ge_emu.runtime.feeds import Sample


def _started_when_needed(start: Callable[[], Run]) -> Run:
    started = functools.cache(start)
    return lambda feeds: started()(feeds)


class Companions:
    """Owns the sessions of the companions, beside one variant of the studied model."""

    def __init__(self, team: EncoderDecoder, studied: Variant, threads: int | None) -> None:
        self.team = team

        def in_fp32(role: str) -> Run:
            return _started_when_needed(lambda: Reference.of(team.models[role], threads).run)

        def on_chip(role: str) -> Run:
            return _started_when_needed(lambda: team.companion(role, studied).start_chip(threads))

        self.references = {role: in_fp32(role) for role in team.files}
        self._chips = {role: on_chip(role) for role in team.roles_on_chip}

    def scores(self, trial: Trial, in_fp32: Collection[str] = ()) -> Scores:
        """Decode on both sides. The chip's side runs the roles `in_fp32` as the reference does."""
        team = self.team
        chips = {role: run for role, run in self._chips.items() if role not in in_fp32}
        scores = Scores.of(
            team.task, team.decoding(trial, self.references, self.references | chips)
        )
        for score in scores.by_option.values():
            text = f"{score.reading.text}, and {team.description()}"
            score.reading = replace(score.reading, text=text)
            score.totals.read = team.read_outputs(score.totals.read)
            step = score.totals.divergence
            if step and team.decoder_for(step.feeds) == team.role:
                own = {name: step.feeds[name] for name in trial.feeds}
                score.totals.divergence = step._replace(feeds=own)
            else:
                score.totals.divergence = None
        return scores


class Requests:
    """A sample of the studied model for each of the user's inputs. It can be read again."""

    def __init__(self, given: Iterable[Sample], team: EncoderDecoder, threads: int | None) -> None:
        self._given = given
        self._team = team
        self._references = Companions(team, team.models[team.role], threads).references

    def __iter__(self) -> Iterator[Request]:
        for sample in self._given:
            try:
                request = Request(self._team.own_feeds(self._references, sample))
            except GeError as error:
                raise error.at(sample.name) from None
            vars(request).update(vars(sample), given=sample.copied(), team=self._team)
            yield request
