"""This module generates seeded nodes and pods that exercise every filter."""

from tests.drivers.kubernetes.harness.manifests import HOSTNAME, ZONE, container, mounting

RACK = "example.com/rack"
NODES = 6
APPS = ["web", "db", "cache"]
TAINTS = ["dedicated", "spot"]
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]


def pin(index):
    """A resource that one node alone has. Unlike a selector, it leaves spread's domains alone."""
    return f"example.com/node-{index}"


class Generator:
    """This makes random nodes and pods from one seeded source."""

    def __init__(self, chance, namespaces, claims):
        self._chance = chance
        self._namespaces = namespaces
        self._claims = claims

    def _maybe(self, likelihood):
        return self._chance.random() < likelihood

    def _some(self, likelihood, make, most=2):
        return (
            [make() for _ in range(self._chance.randint(1, most))]
            if self._maybe(likelihood)
            else []
        )

    def _pick(self, *choices):
        return self._chance.choice(choices)

    def node(self, index):
        labels = {"gen": self._pick("3", "4", "5", "new")}
        for key, values in ((ZONE, "xyz"), (RACK, "pq")):
            labels |= {key: self._pick(*values)} if self._maybe(0.85) else {}
        taints = {key: self._pick(*EFFECTS) for key in TAINTS if self._maybe(0.12)}
        fields = {
            "taints": [
                {"key": k, "value": self._pick("a", "b"), "effect": e} for k, e in taints.items()
            ]
        }
        if self._maybe(0.08):
            fields["unschedulable"] = True
            fields["taints"].append(
                {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
            )
        has = {
            "cpu": self._pick("4", "7500m", "8"),
            "memory": self._pick("8G", "8Gi", "12000Mi"),
            "pods": self._pick("3", "110", "110", "110"),
            "ephemeral-storage": "10G",
            "example.com/nic": self._pick("0", "2"),
            pin(index): "1",
        }
        return {"gpus": self._pick(2, 4, 8), "labels": labels, "has": has, **fields}

    def _container(self, name, **fields):
        asks = {}
        for resource, likelihood, amounts in (
            ("cpu", 0.5, ("100m", "1", "1.5", "3500m")),
            ("memory", 0.5, ("1G", "1Gi", "2e9", "4G")),
            ("ephemeral-storage", 0.1, ("4G", "6Gi")),
            ("example.com/nic", 0.06, ("1", "2")),
        ):
            asks |= {resource: self._pick(*amounts)} if self._maybe(likelihood) else {}
        return container(name, self._pick(0, 0, 1, 1, 2), asks, **fields)

    def _port(self):
        number = self._pick(80, 81)
        address = self._pick("", "0.0.0.0", "10.0.0.1", "10.0.0.2")
        protocol = self._pick("TCP", "TCP", "UDP")
        return {
            "containerPort": number,
            "hostPort": number,
            "hostIP": address,
            "protocol": protocol,
        }

    def _expression(self, key, values, operators=("In", "NotIn", "Exists", "DoesNotExist")):
        operator = self._pick(*operators)
        count = {"In": 2, "NotIn": 1, "Gt": 1, "Lt": 1}.get(operator, 0)
        return {"key": key, "operator": operator, "values": self._chance.sample(values, count)}

    def _node_term(self):
        if self._maybe(0.15):
            name = f"n{self._chance.randrange(NODES)}"
            field = {
                "key": "metadata.name",
                "operator": self._pick("In", "NotIn"),
                "values": [name],
            }
            return {"matchFields": [field]}
        by_zone = self._some(0.7, lambda: self._expression(ZONE, list("xyz")), most=1)
        by_age = self._some(0.4, lambda: self._expression("gen", list("345"), ("Gt", "Lt")), most=1)
        return {"matchExpressions": by_zone + by_age}

    def _selector(self):
        return self._pick(
            *[{"matchLabels": {"app": self._pick(*APPS)}}] * 4,
            *[{"matchExpressions": [self._expression(self._pick("app", "track"), APPS)]}] * 3,
            {},
            None,
        )

    def _pod_term(self):
        term = {
            "topologyKey": self._pick(HOSTNAME, HOSTNAME, ZONE, RACK),
            "labelSelector": self._selector(),
        }
        if self._maybe(0.25):
            term["namespaces"] = [self._pick(*self._namespaces)]
        if self._maybe(0.25):
            term["namespaceSelector"] = self._pick({}, {"matchLabels": {"side": "b"}})
        if term["labelSelector"] == {} and self._maybe(0.7):
            term[self._pick("matchLabelKeys", "mismatchLabelKeys")] = ["app"]
        return term

    def _spread(self, key):
        rule = {
            "topologyKey": key,
            "maxSkew": self._pick(1, 1, 2),
            "whenUnsatisfiable": self._pick(*["DoNotSchedule"] * 5, "ScheduleAnyway"),
            "labelSelector": self._selector(),
            "nodeAffinityPolicy": self._pick("Honor", "Ignore"),
            "nodeTaintsPolicy": self._pick("Honor", "Ignore"),
        }
        if rule["whenUnsatisfiable"] == "DoNotSchedule" and self._maybe(0.25):
            rule["minDomains"] = self._pick(2, 3, 7)
        if rule["labelSelector"] == {}:
            rule["matchLabelKeys"] = ["app"]
        return rule

    def _toleration(self):
        toleration = {"key": self._pick(*TAINTS, ""), "effect": self._pick("", "", *EFFECTS)}
        by_value = toleration["key"] and self._maybe(0.5)
        return toleration | (
            {"value": self._pick("a", "b")} if by_value else {"operator": "Exists"}
        )

    def pod(self, *, resident=False):
        """Its fields, for `manifests.pod`, and the index of its namespace."""
        sidecar = {"restartPolicy": "Always"}
        inits = self._some(0.2, lambda: self._pick({}, {}, sidecar), most=3)
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        affinity = {
            "podAffinity": {required: self._some(0.22, self._pod_term)},
            "podAntiAffinity": {required: self._some(0.08 if resident else 0.22, self._pod_term)},
        }
        if terms := self._some(0.22, self._node_term):
            affinity["nodeAffinity"] = {required: {"nodeSelectorTerms": terms}}
        keys = self._chance.sample([HOSTNAME, ZONE, RACK], self._pick(0, 0, 0, 1, 1, 2))
        ports = self._some(0.4 if resident else 0.25, self._port, most=1)
        fields = {
            "labels": {
                key: self._pick(*APPS)
                for key, p in (("app", 0.9), ("track", 0.3))
                if self._maybe(p)
            },
            "containers": [self._container("main", ports=ports)],
            "initContainers": [self._container(f"init{n}", **kind) for n, kind in enumerate(inits)],
            "affinity": affinity,
            "nodeSelector": {ZONE: self._pick(*"xyz")} if self._maybe(0.08) else {},
            "tolerations": self._some(0.6, self._toleration),
            "topologySpreadConstraints": [self._spread(key) for key in keys],
            "terminationGracePeriodSeconds": 0,
        }
        if self._maybe(0.08):
            fields["runtimeClassName"] = "heavy"
        space = self._pick(0, 0, 1)
        if space == 0 and self._maybe(0.15):
            fields |= mounting(self._pick(*self._claims))
        return fields, space
