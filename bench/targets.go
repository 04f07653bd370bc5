package main

import (
	"fmt"
	"math"
)

const (
	ferryDefault = "Ferry"
	ferryTuned   = "Ferry, tuned"
	plain        = "amqp091-go"
	// realmPrefetch is the tuned window of Ferry and of JetStream on the realm rows.
	realmPrefetch = 2048
)

// targetScenarios are the workloads on which Ferry runs beside its peers.
func targetScenarios() []scenario {
	return []scenario{
		memoryScenario(1), memoryScenario(64),
		rabbitScenario("1 publisher", load{}, target{against: []string{plain}, ratio: 0.95}),
		rabbitScenario("64 publishers", load{publishers: 64},
			target{against: []string{"Watermill, tuned"}, ratio: 1.6}, target{against: []string{plain}, ratio: 1}),
		rabbitAtBest(), rabbitRPC(1), rabbitRPC(64),
		realmScenario("batches", load{publishers: 4, batch: 500, sample: 16}, 2),
		realmScenario("64 publishers", load{publishers: 64, sample: 4}, 1),
		realmUnconfirmed(),
	}
}

// ferries are Ferry on its defaults, and with nothing changed but the prefetch.
func ferries(b broker, l load, tunedPrefetch int) []contender {
	return []contender{
		{ferryDefault, b, l.on(ferry{}.connect)},
		{ferryTuned, b, l.on(ferry{prefetch: tunedPrefetch}.connect)},
	}
}

// bothFerries sets each target for Ferry on its defaults and tuned.
func bothFerries(targets ...target) (both []target) {
	for _, t := range targets {
		tuned := t
		t.of, tuned.of = ferryDefault, ferryTuned
		both = append(both, t, tuned)
	}
	return both
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

func memoryScenario(publishers int) scenario {
	l := load{publishers: publishers, sample: 32}
	unbounded := l // Go CDK sleeps when it finds its queue empty, so it needs a backlog
	unbounded.window = math.MaxInt
	return scenario{
		name: "target/memory, " + plural(publishers, "publisher"),
		contenders: append(ferries(memory, l, prefetch),
			contender{"Watermill", memory, l.on(watermillMemory(false))},
			contender{"Watermill, blocking", memory, l.on(watermillMemory(true))},
			contender{"Go CDK", memory, unbounded.on(cdkMemory)}),
		targets: bothFerries(target{against: []string{"Watermill", "Watermill, blocking", "Go CDK"}, ratio: 10}),
	}
}

func rabbitScenario(name string, l load, targets ...target) scenario {
	return scenario{
		name: "target/rabbitmq, " + name,
		contenders: append(ferries(rabbitMQ, l, prefetch),
			contender{"Watermill", rabbitMQ, l.on(watermillAMQP(false))},
			contender{"Watermill, tuned", rabbitMQ, l.on(watermillAMQP(true))},
			contender{"Go CDK", rabbitMQ, l.on(cdkAMQP)},
			contender{plain, rabbitMQ, l.on(plainAMQP)}),
		targets: bothFerries(targets...),
	}
}

// rabbitAtBest lets each library publish in the way that suits it. Watermill
// waits for each confirm even in a batch, and Go CDK batches concurrent sends,
// so both do best with many publishers.
func rabbitAtBest() scenario {
	batches := load{publishers: 2, batch: 500}
	s := scenario{name: "target/rabbitmq, each at its best", contenders: ferries(rabbitMQ, batches, prefetch)}
	var peers []string
	for _, peer := range []contender{
		{"Watermill, 64 publishers", rabbitMQ, load{publishers: 64}.on(watermillAMQP(true))},
		{"Watermill, 256 publishers", rabbitMQ, load{publishers: 256}.on(watermillAMQP(true))},
		{"Go CDK, 256 publishers", rabbitMQ, load{publishers: 256}.on(cdkAMQP)},
		{"Go CDK, 1,024 publishers", rabbitMQ, load{publishers: 1024}.on(cdkAMQP)},
	} {
		s.contenders, peers = append(s.contenders, peer), append(peers, peer.name)
	}
	s.contenders = append(s.contenders, contender{plain, rabbitMQ, batches.on(plainAMQP)})
	s.targets = bothFerries(target{against: peers, ratio: 2}, target{against: peers, cpu: true, ratio: 0.5})
	return s
}

func rabbitRPC(callers int) scenario {
	l := load{publishers: callers}
	return scenario{
		name: "target/rabbitmq, RPC, " + plural(callers, "caller"),
		contenders: []contender{
			{ferryDefault, rabbitMQ, l.on(ferry{}.connectRPC)},
			{ferryTuned, rabbitMQ, l.on(ferry{prefetch: prefetch, unconfirmed: true}.connectRPC)},
			{plain, rabbitMQ, l.on(plainRPC(false))},
			{plain + ", guarded", rabbitMQ, l.on(plainRPC(true))},
		},
		targets: bothFerries(target{against: []string{plain}, ratio: 0.9}),
	}
}

func realmScenario(name string, l load, ratio float64) scenario {
	return scenario{
		name: "target/realm, " + name,
		contenders: append(ferries(realm, l, realmPrefetch),
			contender{"JetStream", nats, l.on(jetStream)},
			contender{"JetStream with fsync", natsSync, l.on(jetStream)}),
		targets: bothFerries(target{against: []string{"JetStream"}, ratio: ratio}),
	}
}

func realmUnconfirmed() scenario {
	l := load{sample: 32}
	return scenario{
		name: "target/realm, no confirm, no ack",
		contenders: []contender{
			{ferryDefault, realm, l.on(ferry{unconfirmed: true}.connect)},
			{ferryTuned, realm, l.on(ferry{unconfirmed: true, prefetch: realmPrefetch}.connect)},
			{"core NATS", nats, l.on(coreNATS)},
		},
		targets: bothFerries(target{against: []string{"core NATS"}, ratio: 0.5}),
	}
}
