package main

import "time"

// wideScenarios are the workloads that Ferry runs alone, on each transport.
func wideScenarios() []scenario {
	busy := load{publishers: 64, sample: 8}
	sized := func(publishers, size int) load { return load{publishers: publishers, size: size} }
	tuned := func(f ferry) library {
		f.prefetch = prefetch
		return f.connect
	}
	return []scenario{
		everywhere("256 B", busy.on(tuned(ferry{}))),
		everywhere("16 B", load{publishers: 64, size: 16, sample: 8}.on(tuned(ferry{}))),
		everywhere("4 KiB", sized(64, 4<<10).on(tuned(ferry{}))),
		everywhere("256 KiB", sized(8, 256<<10).on(tuned(ferry{}))),
		everywhere("8 MiB", sized(2, 8<<20).on(tuned(ferry{}))),
		everywhere("ten headers", busy.on(tuned(ferry{headers: 10}))),
		everywhere("fan-out to 100", load{publishers: 64, copies: 100, sample: 8}.on(tuned(ferry{}))),
		// Each subscription is a quorum queue on RabbitMQ, where ten thousand take minutes to make.
		{name: "wide/wildcard subscriptions", contenders: []contender{
			{"memory, 10,000", memory, busy.on(tuned(ferry{wildcards: 10_000}))},
			{"realm, 10,000", realm, busy.on(tuned(ferry{wildcards: 10_000}))},
			{"rabbitmq, 1,000", rabbitMQ, busy.on(tuned(ferry{wildcards: 1000}))},
		}},
		everywhere("16 workers, 100 keys", busy.on(tuned(ferry{concurrency: 16, keys: 100}))),
		everywhere("1 ms handler, 64 workers", busy.on(tuned(ferry{concurrency: 64, work: time.Millisecond}))),
		everywhere("10% retries", load{publishers: 64, sample: 7}.on(tuned(ferry{retryEvery: 10}))),
		everywhere("typed helpers", busy.on(tuned(ferry{typed: true}))),
		everywhere("tracing on", busy.on(tuned(ferry{traced: true}))),
		everywhere("RPC, 1 caller", load{}.on(ferry{}.connectRPC)),
		everywhere("RPC, 64 callers", busy.on(ferry{prefetch: prefetch}.connectRPC)),
		everywhere("a message every 5 ms", load{pause: 5 * time.Millisecond}.on(ferry{}.connect)),
		{name: "wide/tyo-mq JSON clients", contenders: []contender{{"realm", realm, load{sample: 8}.on(socketIO)}}},
		everywhere("backlog of 100,000, filled and drained", backlog(100_000)),
		everywhere("backlog of 1,000,000, filled and drained", backlog(1_000_000)),
		everywhere("replay of 2,000 dead letters", replay(2000)),
		everywhere("replay of 20,000 dead letters", replay(20_000)),
		{name: "wide/ferry publish from stdin", contenders: []contender{{"realm", realm, publishLines}, {"rabbitmq", rabbitMQ, publishLines}}},
		everywhere("time to subscribe", subscribing),
		{name: "wide/time to recover", contenders: []contender{{"realm", realm, recovering}, {"rabbitmq", rabbitMQ, recovering}}},
	}
}

func everywhere(name string, t trial) scenario {
	s := scenario{name: "wide/" + name}
	for _, b := range []broker{memory, realm, rabbitMQ} {
		s.contenders = append(s.contenders, contender{string(b), b, t})
	}
	return s
}
