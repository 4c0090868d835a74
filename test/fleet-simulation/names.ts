/** The model keeps all vhosts in one table. A name outside "/" has its vhost in front, as in `shop:q0`. */

export const qualify = (vhost: string, name: string) => (vhost === "/" ? name : `${vhost}:${name}`);

export const vhostOf = (qualified: string) =>
  qualified.includes(":") ? qualified.slice(0, qualified.indexOf(":")) : "/";

export const nameOf = (qualified: string) => qualified.slice(qualified.indexOf(":") + 1);
