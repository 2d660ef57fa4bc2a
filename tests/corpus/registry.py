"""Collects labelled rules. A builder returns `(fn, args)`, and perhaps options for `certify`."""

from functools import partial

from tests.corpus.cases import Case


class Registry(list):
    def sound(self, x64=False):
        return partial(self._add, True, None, x64)

    def faulty(self, culprit=None, x64=False):
        return partial(self._add, False, culprit, x64)

    def pair(self, right, wrong, culprit=0, x64=False):
        """Adds a builder twice: it is sound with the setting `right` and faulty with `wrong`."""

        def add(build):
            name, why = build.__name__, build.__doc__
            self.append(Case(name, True, "", why, partial(build, right), x64))
            self.append(Case(f"{name}_wrong", False, "", why, partial(build, wrong), x64, culprit))
            return build

        return add

    def _add(self, is_sound, culprit, x64, build):
        self.append(Case(build.__name__, is_sound, "", build.__doc__, build, x64, culprit))
        return build
