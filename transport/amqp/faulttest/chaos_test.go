//go:build chaos

package faulttest

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
)

// These tests run one at a time, so that each has the machine for its figures.

func TestChaosCutAtEveryPointOfRecovery(t *testing.T) {
	s, proxy := startProxied(t, setup{convicts: true})
	t.Log(cutDuringRecovery(s, proxy, 47), "points")
	s.finish()
}

// Faults follow each other without waiting for a recovery.
func TestChaosLinkStorm(t *testing.T) {
	s, proxy := startProxied(t, setup{query: briskHeartbeat, publishers: 4, convicts: true})
	random := rand.New(rand.NewPCG(1, 2))
	direction := func() faultnet.Direction { return faultnet.Direction(random.IntN(2)) }
	faults := []func(){
		proxy.Cut,
		proxy.Down,
		func() { proxy.Freeze() },
		func() { proxy.Freeze(direction()) },
		func() { proxy.HalfOpen(faultnet.Client) },
		func() { proxy.HalfOpen(faultnet.Server) },
		func() { proxy.CutAfter(direction(), random.IntN(20_000)) },
	}
	for range 60 {
		faults[random.IntN(len(faults))]()
		time.Sleep(time.Duration(random.IntN(600)) * time.Millisecond)
		proxy.Restore()
		time.Sleep(time.Duration(random.IntN(1000)) * time.Millisecond)
	}
	t.Log(s.events.count(messaging.EventDisconnected), "links lost")
	s.finish()
}

func TestChaosBrokerKilledAgainAndAgain(t *testing.T) {
	node := rabbittest.Start(t, rabbittest.Options{})
	s := startScene(t, setup{vhost: node.DefaultVhost(), retryDelay: time.Second, publishers: 4})
	for range 5 {
		s.awaitProgress(300)
		node.Kill()
		check(t, node.Start())
	}
	s.finish()
}

func TestChaosCluster(t *testing.T) {
	cluster := rabbittest.StartCluster(t, 3, rabbittest.Options{})
	version, err := cluster.Nodes[0].Version()
	check(t, err)
	t.Log("RabbitMQ", version)
	// With this delay, hundreds of retries are waiting whenever a node dies.
	s := clusterScene{cluster, startScene(t, setup{
		vhost: cluster.Nodes[0].DefaultVhost(), addrs: cluster.Addrs(), retryDelay: 3 * time.Second, publishers: 4,
	})}

	s.surviveKill("the connected node killed", s.connectedNode())

	leader := s.leader()
	if leader == s.connectedNode() {
		leader = s.other(leader)
		s.moveLeader(leader)
	}
	s.surviveKill("the queue's leader killed", leader)

	for _, node := range cluster.Nodes {
		s.vhost.Node = s.other(node)
		check(t, node.Stop())
		s.awaitProgress(100)
		check(t, node.Start())
		s.awaitReplicas(node)
	}
	t.Log("every node restarted in turn:")
	s.finish()
}

// clusterScene looks at the cluster through whichever node is up.
type clusterScene struct {
	cluster *rabbittest.Cluster
	*scene
}

// surviveKill requires everything confirmed, waiting retries included, to be
// handled while victim is still down.
func (s clusterScene) surviveKill(what string, victim *rabbittest.Node) {
	s.t.Helper()
	s.awaitProgress(1000)
	s.vhost.Node = s.other(victim)
	victim.Kill()
	s.awaitProgress(1000)
	s.drain()
	s.t.Logf("%s: %s", what, s.ledger.figures())
	check(s.t, victim.Start())
	s.awaitReplicas(victim)
	s.startLoad()
}

func (s clusterScene) named(name string) *rabbittest.Node {
	return s.cluster.Nodes[slices.IndexFunc(s.cluster.Nodes, func(n *rabbittest.Node) bool { return n.Name() == name })]
}

func (s clusterScene) other(than *rabbittest.Node) *rabbittest.Node {
	return s.cluster.Nodes[(slices.Index(s.cluster.Nodes, than)+1)%len(s.cluster.Nodes)]
}

func (s clusterScene) connectedNode() *rabbittest.Node {
	s.t.Helper()
	connections, err := s.vhost.Connections()
	check(s.t, err)
	return s.named(connections[0].Node)
}

// leader is the node that leads the work queue.
func (s clusterScene) leader() *rabbittest.Node {
	s.t.Helper()
	var queues []rabbittest.Queue
	eventually(s.t, func() (err error) {
		queues, err = s.vhost.Queues()
		return err
	})
	return s.named(queues[slices.IndexFunc(queues, func(q rabbittest.Queue) bool { return q.Name == jobsQueue })].Leader)
}

func (s clusterScene) moveLeader(to *rabbittest.Node) {
	s.t.Helper()
	eventually(s.t, func() error {
		if s.leader() == to {
			return nil
		}
		return errors.Join(errors.New("the queue's leader has not moved"), to.Eval(nil, `
			{ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(%s, queue, %s)),
			rabbit_quorum_queue:transfer_leadership(Q, node()), ok`, s.vhost.Name, jobsQueue))
	})
}

// awaitReplicas waits, as an operator does between nodes, until node has
// rejoined each queue that has a replica on it.
func (s clusterScene) awaitReplicas(node *rabbittest.Node) {
	s.t.Helper()
	eventually(s.t, func() error {
		return node.Eval(nil, `[{ok, _, _} = ra:members({element(1, amqqueue:get_pid(Q)), node()})
			|| Q <- rabbit_amqqueue:list(), lists:member(node(), maps:get(nodes, amqqueue:get_type_state(Q), []))], ok`)
	})
}
