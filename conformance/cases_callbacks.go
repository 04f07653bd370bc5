package conformance

import (
	"sync/atomic"

	"github.com/ferrymq/ferry/messaging"
)

var callbackCases = []testCase{
	{draining, "OnEventMayCloseTheConnection", func(s *scene) {
		checkOnEventCloses(s, func(conn messaging.Connection, _ *tap) error { return conn.Close(s.ctx) }, messaging.EventDisconnected)
	}},
	{draining, "OnEventMayCloseASubscription", func(s *scene) {
		checkOnEventCloses(s, func(_ messaging.Connection, tp *tap) error { return tp.Close(s.ctx) }, messaging.EventSubscriptionFailed)
	}},
	{draining, "WatcherMayCloseTheConnection", func(s *scene) {
		c, closed := s.connect(), newFeed[error]()
		s.ok("Watch", errOf(c.conn.Watch(s.ctx, messaging.RoleProducer, s.name("p"), func(bool) { closed.add(c.conn.Close(s.ctx)) })))
		s.ok("Close", take(s, closed, "Close to return in the watcher"))
	}},
}

// checkOnEventCloses calls stop from OnEvent, on the event that a cut causes.
func checkOnEventCloses(s *scene, stop func(messaging.Connection, *tap) error, on messaging.EventKind) {
	s.t.Helper()
	var onCut atomic.Pointer[func()]
	cfg, returned := s.h.Config, newFeed[error]()
	cfg.OnEvent = func(e messaging.Event) {
		if f := onCut.Load(); f != nil && e.Kind == on {
			(*f)()
		}
	}
	connector, network := s.h.Dial(s.t, cfg)
	conn, err := cfg.OpenConnector(s.ctx, connector)
	s.ok("Open", err)
	c := &peer{s: s, conn: conn, network: network}
	tp := c.consumer(identity{}).subscribe(subConfig{Queue: s.queue("q"), Once: true})
	onCut.Store(new(func() { returned.add(stop(conn, tp)) }))
	network.Cut()
	s.ok("Close", take(s, returned, "Close to return in OnEvent"))
	s.until("the subscription to end", tp.Done())
	c.close()
}
