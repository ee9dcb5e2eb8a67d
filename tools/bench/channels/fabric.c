/* libfabric, single-threaded. The variant is its provider's name. */
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include "channel.h"

enum { MAX_ADDRESS = 256, BATCH = 16 };

static struct fid_ep *endpoint;
static struct fid_cq *completions;
static fi_addr_t peer;
static int injects;

void channel_open(struct channel *given) {
  channel = *given;
  struct fi_info *hints = fi_allocinfo(), *info;
  struct fid_fabric *fabric;
  struct fid_domain *domain;
  struct fid_av *addresses;
  char ours[MAX_ADDRESS] = {0}, theirs[MAX_ADDRESS];
  size_t len = MAX_ADDRESS;
  hints->caps = FI_MSG;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR;
  hints->fabric_attr->prov_name = strdup(channel.variant);
  MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
  injects = channel.size <= info->tx_attr->inject_size;
  MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
  MUST(fi_domain(fabric, info, &domain, NULL));
  MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL));
  MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT, .size = 4 * channel.slots}, &completions, NULL));
  MUST(fi_endpoint(domain, info, &endpoint, NULL));
  MUST(fi_ep_bind(endpoint, &addresses->fid, 0));
  MUST(fi_ep_bind(endpoint, &completions->fid, FI_TRANSMIT | FI_RECV));
  MUST(fi_enable(endpoint));
  MUST(fi_getname(&endpoint->fid, ours, &len));
  exchange(ours, theirs, MAX_ADDRESS);
  MUST(fi_av_insert(addresses, theirs, 1, &peer, 0, NULL) != 1);
}

void channel_send(size_t slot) {
  ssize_t status;
  while ((status = injects ? fi_inject(endpoint, outgoing(slot), channel.size, peer)
                           : fi_send(endpoint, outgoing(slot), channel.size, NULL, peer, &channel.is_sent[slot])) == -FI_EAGAIN)
    channel_poll();
  MUST(status);
  if (injects) channel.is_sent[slot] = 1;
}

void channel_receive(size_t slot) {
  MUST(fi_recv(endpoint, incoming(slot), channel.size, NULL, FI_ADDR_UNSPEC, &channel.has_arrived[slot]));
}

void channel_poll(void) {
  struct fi_cq_entry done[BATCH];
  ssize_t count = fi_cq_read(completions, done, BATCH);
  MUST(count < 0 && count != -FI_EAGAIN);
  for (ssize_t i = 0; i < count; i++) *(char *)done[i].op_context = 1;
}

void channel_close(void) { MUST(fi_close(&endpoint->fid)); }
